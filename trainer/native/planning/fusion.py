"""Drops the tasks that nothing needs, and joins loops into groups that make one pass over memory."""

import math
from collections.abc import Collection, Sequence

from trainer.native.planning.tasks import Access, Loop, Task, access_of, merged_axes

_MOST_LOOPS = 48  # in a group
_FARTHEST_MOVE = 24  # how many groups back a loop may be moved, which makes its result live that much longer


def without_dead_tasks(tasks: Sequence[Task], needed: Collection[int]) -> list[Task]:
    """Returns the tasks that are essential, or lead to one or to a buffer in `needed`."""
    live = set(needed)
    kept = []
    for task in reversed(tasks):
        if task.is_essential or any(view.buffer in live for view in task.writes):
            live.update(view.buffer for view in task.reads)
            kept.append(task)
    return kept[::-1]


def repeated_along_rows(access: Access, row_length: int) -> Access:
    """Returns how a loop's elements see a view that has a value for each of its rows."""
    return access._replace(axes=merged_axes([*access.axes, (row_length, 0)]))


class LoopGroup:
    """Loops over the same elements, or over their rows. A loop uses another's result only at the same element."""

    def __init__(self, loop: Loop) -> None:
        self.loops: list[Loop] = []
        self.count = math.prod(loop.shape)
        self.row_length = 1
        # How the elements go through each buffer. None stands for sums of columns, which are known only at the end.
        self._reads: dict[int, set[Access | None]] = {}
        self._writes: dict[int, set[Access | None]] = {}
        self.add(loop)

    def add(self, loop: Loop) -> bool:
        """Takes the loop in and returns True, if it fits."""
        count = math.prod(loop.shape)
        row_length = max(self.row_length, loop.row_length)
        is_for_rows = count != self.count
        if is_for_rows and (count * self.row_length != self.count or loop.row_length > 1):
            return False
        if len(self.loops) >= _MOST_LOOPS or (loop.row_length > 1 and self.row_length not in (1, loop.row_length)):
            return False
        reads = [access_of(view, loop.shape, loop.order) for view in loop.reads]
        if is_for_rows:
            reads = [repeated_along_rows(access, row_length) for access in reads]
        if any(self._writes.get(access.buffer, {access}) != {access} for access in reads):
            return False
        if target := loop.target:
            is_per_row = is_for_rows or loop.row_length > 1
            written = repeated_along_rows(target, row_length) if is_per_row else target
            others = self._reads.get(target.buffer, set()) | self._writes.get(target.buffer, set())
            if others - {written} or (others and loop.ending == "column_sum"):
                return False
            self._writes[target.buffer] = {None if loop.ending == "column_sum" else written}
        for access in reads:
            self._reads.setdefault(access.buffer, set()).add(access)
        self.loops.append(loop)
        self.row_length = row_length
        return True


def fuse(tasks: Sequence[Task]) -> list[Task | LoopGroup]:
    """Returns the tasks in an order that gives the same results, with each loop in a group."""
    schedule = _Schedule()
    for task in tasks:
        schedule.add(task)
    return schedule.entries


class _Schedule:
    def __init__(self) -> None:
        self.entries: list[Task | LoopGroup] = []
        self._places: dict[Task | LoopGroup, int] = {}
        self._writers: dict[int, Task | LoopGroup] = {}  # the last of each buffer
        self._readers: dict[int, list[Task | LoopGroup]] = {}  # of each buffer, since it was last written

    def add(self, task: Task) -> None:
        entry = self._group_for(task) if isinstance(task, Loop) else self._append(task)
        for view in task.reads:
            self._readers.setdefault(view.buffer, []).append(entry)
        for view in task.writes:
            self._writers[view.buffer] = entry
            self._readers[view.buffer] = []

    def _append(self, entry: Task | LoopGroup) -> Task | LoopGroup:
        self._places[entry] = len(self.entries)
        self.entries.append(entry)
        return entry

    def _earliest_place(self, task: Task) -> int:
        """Returns the place of the last entry that the task must not come before, or -1."""
        earlier = [self._writers[view.buffer] for view in (*task.reads, *task.writes) if view.buffer in self._writers]
        earlier += [reader for view in task.writes for reader in self._readers.get(view.buffer, ())]
        return max((self._places[entry] for entry in earlier), default=-1)

    def _group_for(self, loop: Loop) -> Task | LoopGroup:
        earliest = self._earliest_place(loop)
        last = len(self.entries) - 1
        for place in dict.fromkeys((earliest, last)):
            is_near = place >= max(0, last - _FARTHEST_MOVE)
            if is_near and isinstance(group := self.entries[place], LoopGroup) and group.add(loop):
                return group
        group = LoopGroup(loop)
        open_group = self.entries[last] if earliest < last else None
        if isinstance(open_group, LoopGroup) and group.count < open_group.count:
            # A small loop goes first, so that the large ones which read its result can still join the large group.
            self.entries.pop()
            self._append(group)
            self._append(open_group)
            return group
        return self._append(group)
