"""Reads a column of prose as hashed tokens. docs/exporting.md repeats the rule, for services that feed an export."""

import functools
import itertools
import math
import re
import unicodedata
import zlib

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.data.schema import TOKEN_HASHES
from trainer.data.tables.cells import missing_to_null, to_text

_ALONE = r"\u3040-\u9fff\u2600-\u27bf\U0001f300-\U0001faff"  # Each Chinese or Japanese character or emoji is a word.
# Python takes the vowel marks of Hebrew, Arabic and the scripts of South Asia for no part of a word.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0900-\u0963\u0966-\u0eff\u0f71-\u1049\u1780-\u17d3"
WORD = rf"[{_ALONE}]|(?:[^\W{_ALONE}]|[{_MARKS}])+"
_WORD = re.compile(WORD)
_MOST_CHARACTERS = 20_000  # of one cell
_MOST_SLOTS = 384
_FEWEST_SLOTS = 16
_MOST_CELLS = 2**27  # A table with very many rows gets fewer slots.
_SAMPLED_ROWS = 2000
RULE = {"version": 1, "word": WORD, "characters": _MOST_CHARACTERS, "modulus": TOKEN_HASHES - 1}  # for an export


def _hashed(token: str) -> int:
    return 1 + zlib.crc32(token.encode(errors="replace")) % (TOKEN_HASHES - 1)


@functools.lru_cache(1 << 16)
def _hashes_of_word(word: str) -> tuple[int, tuple[int, ...]]:
    """Returns the hash of a word, and those of its runs of four characters, with a mark for each of its ends."""
    marked = f"<{word}>"
    return _hashed(word), tuple(_hashed(f"#{marked[start : start + 4]}") for start in range(len(marked) - 3))


def tokens_of(text: str, slots: int) -> list[int]:
    """Returns the first different hashes of a text: of its words, then of its pairs of words, then of parts of words.

    >>> tokens_of("Good  tea!", 9) == tokens_of("good tea", 9), len(tokens_of("good tea", 9))
    (True, 8)
    """
    words = _WORD.findall(unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS]).casefold())
    hashes = list(map(_hashes_of_word, words))
    pairs = map(_hashed, map(" ".join, itertools.pairwise(words)))
    parts = itertools.chain.from_iterable(each for _, each in hashes)
    return list(dict.fromkeys(itertools.chain((each for each, _ in hashes), pairs, parts)))[:slots]


def slots_for(column: pl.Series) -> int:
    """Returns how many tokens to keep of each cell, so that nineteen of twenty cells lose none if that is possible."""
    texts = _texts(column).drop_nulls()
    sample = texts.gather_every(max(1, len(texts) // _SAMPLED_ROWS))
    needed = np.quantile([0, *(len(tokens_of(each, _MOST_SLOTS)) for each in sample)], 0.95)
    return max(_FEWEST_SLOTS, min(16 * math.ceil(needed / 16), _MOST_CELLS // len(column)))


def read_tokens(column: pl.Series, slots: int) -> NDArray[np.float32]:
    """Returns [row, slot]. The slots that a text leaves over are 0, and all those of a missing text are NaN."""
    found = np.zeros((len(column), slots), np.float32)
    for row, text in enumerate(_texts(column)):
        if text is None:
            found[row] = np.nan
        else:
            tokens = tokens_of(text, slots)
            found[row, : len(tokens)] = tokens
    return found


def _texts(column: pl.Series) -> pl.Series:
    return missing_to_null(to_text(column))
