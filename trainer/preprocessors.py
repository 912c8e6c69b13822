"""`Preprocessor`, and the built-in ones."""

from trainer.data.encoders import Bins, Codes, Robust
from trainer.data.preprocessors import Impute, Normalise, OneHot, Permute, Preprocessor, Reshape, Shuffle, Standardise

__all__ = [
    "Bins",
    "Codes",
    "Impute",
    "Normalise",
    "OneHot",
    "Permute",
    "Preprocessor",
    "Reshape",
    "Robust",
    "Shuffle",
    "Standardise",
]
