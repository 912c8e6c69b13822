"""Joins the chunks in which a table was read into one `Source`."""

from dataclasses import replace

import numpy as np
import polars as pl

from trainer.data.schema import Column
from trainer.data.source import Source


def concatenate_chunks(chunks: list[Source]) -> Source:
    """Returns one source with the features of all the chunks."""
    first = chunks[0]
    if len(chunks) == 1 or first.schema is None:
        return first
    columns = _unify_categories(first.schema.columns, chunks[1:])
    empty = [np.zeros(len(chunk.inputs), bool) if chunk.empty is None else chunk.empty for chunk in chunks]
    carried = []
    for parts in zip(*(chunk.carried for chunk in chunks), strict=True):
        carried.append(pl.concat([part.to_frame() for part in parts], how="vertical_relaxed").to_series())
    return replace(
        first,
        inputs=np.concatenate([chunk.inputs for chunk in chunks]),
        schema=replace(first.schema, columns=columns),
        empty=np.concatenate(empty),
        carried=carried,
    )


def _unify_categories(columns: list[Column], later_chunks: list[Source]) -> list[Column]:
    """Renumbers the later chunks' categories in place, and returns the first chunk's `columns` with all of them.

    Each chunk has numbered the categories that were new to it in its own way.
    """
    codes: dict[str, dict[str, int]] = {}
    for column in columns:
        if column.categories is not None:
            codes[column.name] = {value: code for code, value in enumerate(column.categories)}
    for chunk in later_chunks:
        for position, column in enumerate(chunk.schema.features if chunk.schema else ()):
            if column.categories:
                shared = codes[column.name]
                new_codes = [shared.setdefault(value, len(shared)) for value in column.categories]
                old_codes = np.nan_to_num(chunk.inputs[:, position], nan=-1).astype(int)
                chunk.inputs[:, position] = np.array([*new_codes, np.nan])[old_codes]
    return [replace(each, categories=tuple(codes[each.name])) if each.name in codes else each for each in columns]
