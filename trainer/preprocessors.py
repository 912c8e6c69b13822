"""`Preprocessor`, and the built-in ones."""

from trainer.data.preprocessors import Impute, Normalise, OneHot, Permute, Preprocessor, Reshape, Shuffle, Standardise

__all__ = ["Impute", "Normalise", "OneHot", "Permute", "Preprocessor", "Reshape", "Shuffle", "Standardise"]
