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


class FeatureBlocks:
    """The features of some rows, which stay in the tensors that they were made in until they are taken."""

    def __init__(self, values: Tensor) -> None:
        self._blocks = [values]
        self._places = [(0, position) for position in range(values.shape[-1])]  # each feature's block and position

    def take(self, features: Sequence[int] | None = None) -> Tensor:
        places = self._places if features is None else [self._places[each] for each in features]
        wanted: dict[int, list[int]] = {}
        for block, position in places:
            wanted.setdefault(block, []).append(position)
        if len(wanted) == 1:
            return take_features(self._blocks[places[0][0]], wanted[places[0][0]])
        for block, positions in wanted.items():
            if 2 * len(positions) > (width := self._blocks[block].shape[-1]):  # To join all of it saves a copy.
                wanted[block] = list(range(width))
        joined = join_features([take_features(self._blocks[block], each) for block, each in wanted.items()])
        in_order = ((block, position) for block, positions in wanted.items() for position in positions)
        index_of = {place: index for index, place in enumerate(in_order)}
        return take_features(joined, [index_of[place] for place in places])

    def rearrange(self, new: "FeatureBlocks", kept: Sequence[int], order: Sequence[int]) -> None:
        """Makes its features those of `new` followed by the `kept` ones, and then takes them in that `order`."""
        places = [(len(self._blocks) + block, position) for block, position in new._places]
        places += [self._places[each] for each in kept]
        self._blocks += new._blocks
        self._places = [places[each] for each in order]
