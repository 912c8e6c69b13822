"""`Preprocessor`, and the built-in ones."""

from trainer.data.preprocessing.bins import Bins
from trainer.data.preprocessing.categorical import Codes, OneHot
from trainer.data.preprocessing.impute import Impute
from trainer.data.preprocessing.log import Log
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.preprocessing.rearrangements import Permute, Reshape, Shuffle
from trainer.data.preprocessing.scalers import Normalise, Robust, Standardise
from trainer.data.preprocessing.vocabulary import Vocabulary

__all__ = [
    "Bins",
    "Codes",
    "Impute",
    "Log",
    "Normalise",
    "OneHot",
    "Permute",
    "Preprocessor",
    "Reshape",
    "Robust",
    "Shuffle",
    "Standardise",
    "Vocabulary",
]
