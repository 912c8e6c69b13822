"""Selects and joins features, which are on the last axis.

The results keep each feature's values side by side in memory, so the next selection copies whole stretches. That is
several times as fast as picking single values out of each row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def take_features(values: Tensor, positions: Sequence[int]) -> Tensor:
    if positions and list(positions) == list(range(positions[0], positions[0] + len(positions))):
        return values[..., positions[0] : positions[0] + len(positions)]
    indices = torch.tensor(positions, dtype=torch.int64, device=values.device)
    return values.movedim(-1, 0).contiguous().index_select(0, indices).movedim(0, -1)


def join_features(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.movedim(-1, 0) for part in parts]).movedim(0, -1)


def has_feature_layout(rows: Tensor) -> bool:
    """True for rows that lie in memory as those of `join_features` do. An export must not depend on that."""
    return not torch.compiler.is_exporting() and rows.stride(0) == 1 and len(rows) > 1
