"""Predicts for a table's rows in one native call, which holds the preprocessing and the networks of all the folds.

The calls are recorded once and kept with the model. They give up wherever there is something to report, and the
model then takes its ordinary way.
"""

import math
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.preprocessing.profiles import MIN_ROWS
from trainer.data.source import Source
from trainer.native.finite import count_non_finite
from trainer.native.replaying.inference import InferenceCalls

if TYPE_CHECKING:
    from trainer.data.tables.plain_records import PlainRecords

_ELEMENTS_PER_BATCH = 2**19  # of the network's input, so that a batch stays in the processor's cache
_FEWEST_ROWS = 8192  # With fewer, the recording takes longer than it saves.


class TableCalls:
    """A copy of a model, or an unpickled one, records its calls anew."""

    def __init__(self) -> None:
        self._calls = InferenceCalls()
        self._recorded_sizes: set[int] = set()
        self._lock = threading.Lock()  # A replay has one arena, and a service may have many threads.
        self._records: PlainRecords | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TableCalls, ()

    def for_records(self, predict: Callable[[Tensor], Tensor], pipeline: Pipeline, given: Any) -> Tensor | None:
        """Returns the values for one plain record, or for a list of so few that they show nothing about a column."""
        records = [given] if isinstance(given, Mapping) else given
        if not isinstance(records, list) or not 0 < len(records) < MIN_ROWS or not isinstance(records[0], Mapping):
            return None
        if self._records is None or self._records.schema is not pipeline.schema:
            from trainer.data.tables.plain_records import PlainRecords  # Polars takes a while to import.

            check = pipeline.shift_check()
            assert pipeline.schema and check
            self._records = PlainRecords(pipeline.schema, check.usual_ranges())
        rows = self._records.read(records)
        return None if rows is None else self._predict(predict, rows, 1)

    def for_source(self, predict: Callable[[Tensor], Tensor], pipeline: Pipeline, source: Source) -> Tensor | None:
        """Returns the values for a long table, or for a chunk of one."""
        rows = source.inputs
        is_plain = isinstance(rows, np.ndarray) and rows.dtype == np.float32 and rows.shape[1:] == pipeline.sample_shape
        if not is_plain or len(rows) < _FEWEST_ROWS or source.empty is not None or (np.abs(rows) > 1e15).any():
            return None
        width = len(pipeline.made_of or ()) or 1
        return self._predict(predict, rows, min(1024, 2 ** max(5, int(math.log2(_ELEMENTS_PER_BATCH / width)))))

    def _predict(self, predict: Callable[[Tensor], Tensor], rows: NDArray[np.float32], size: int) -> Tensor | None:
        # The first rows fill the last batch up, so that one recording serves all.
        batches = torch.from_numpy(np.resize(rows, (math.ceil(len(rows) / size), size, rows.shape[1])))
        roots = {"the model": predict}
        try:
            with self._lock, torch.no_grad():
                if size not in self._recorded_sizes:  # Torch makes the first call, whose last bits may differ.
                    self._recorded_sizes.add(size)
                    self._calls(predict, roots, batches[0].clone())
                values = torch.cat([self._calls(predict, roots, batch.clone()) for batch in batches])[: len(rows)]
        except UsageError:
            return None
        return None if count_non_finite(values) else values
