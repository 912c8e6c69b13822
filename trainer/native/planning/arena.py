"""Places buffers in one stretch of memory, so that those which are never needed together share it."""

import bisect
from collections.abc import Mapping, Sequence

_ALIGNMENT = 64


def place_buffers(
    lifetimes: Mapping[int, tuple[int, int]],
    buffer_bytes: Sequence[int],
    overwrites: Sequence[Sequence[tuple[int, int]]],
) -> tuple[dict[int, int], int]:
    """Returns each buffer's offset and the bytes that all take, given the first and last task that needs each.

    `overwrites` has, for each task, the results that may take the place of an operand, which is in the cache already.
    """
    lifetimes = dict(lifetimes)
    hosts: dict[int, int] = {}  # the buffer whose memory each of those results has
    for place, pairs in enumerate(overwrites):
        for result, operand in pairs:
            host = hosts.get(operand, operand)
            are_alike = result in lifetimes and host in lifetimes and buffer_bytes[result] == buffer_bytes[host]
            if are_alike and lifetimes[result][0] == place == lifetimes[host][1] < lifetimes[result][1]:
                lifetimes[host] = (lifetimes[host][0], lifetimes.pop(result)[1])
                hosts[result] = host
    sizes = {buffer: max(1, -(-buffer_bytes[buffer] // _ALIGNMENT)) * _ALIGNMENT for buffer in lifetimes}
    events = [(first, 0, -sizes[buffer], buffer) for buffer, (first, _) in lifetimes.items()]
    events += [(last, 1, 0, buffer) for buffer, (_, last) in lifetimes.items()]
    memory = _FreeList()
    offsets: dict[int, int] = {}
    for _, is_end, _, buffer in sorted(events):
        if is_end:
            memory.free(offsets[buffer], sizes[buffer])
        else:
            offsets[buffer] = memory.take(sizes[buffer])
    return offsets | {result: offsets[host] for result, host in hosts.items()}, memory.size


class _FreeList:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # the start and the end of each, in order

    def take(self, size: int) -> int:
        """Returns the start of the smallest gap that is large enough, or else of new memory at the end."""
        fitting = [(end - start, place) for place, (start, end) in enumerate(self._gaps) if end - start >= size]
        if not fitting:
            start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
            self.size = start + size
            return start
        place = min(fitting)[1]
        start, end = self._gaps.pop(place)
        if start + size < end:
            self._gaps.insert(place, (start + size, end))
        return start

    def free(self, start: int, size: int) -> None:
        end = start + size
        place = bisect.bisect(self._gaps, (start, end))
        if place < len(self._gaps) and self._gaps[place][0] == end:
            end = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, end))
