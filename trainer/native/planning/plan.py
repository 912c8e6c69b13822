"""A graph's instructions, and where its buffers lie. A plan holds no tensor, so equal graphs share one."""

import threading
from collections.abc import Sequence

import torch

from trainer.native import core
from trainer.native.graph import Graph, Node, View
from trainer.native.planning.arena import place_buffers
from trainer.native.planning.builder import Builder
from trainer.native.planning.epilogues import join_epilogues
from trainer.native.planning.fusion import LoopGroup, fuse, without_dead_tasks
from trainer.native.planning.loop_code import loop_kernel
from trainer.native.planning.lowering import lower
from trainer.native.planning.tasks import Call, Kernel, SaveGenerators, Task

_KEPT_PLANS = 16
_plans: dict[tuple[str, bool], "Plan"] = {}  # the most recently used comes last
_plans_lock = threading.Lock()

# These can turn a subnormal number into an ordinary one, or tell it from zero.
_MAGNIFYING = {"log", "log2", "log10", "xlogy", "sqrt", "rsqrt", "pow", "reciprocal", "sgn", "sign", "logical_not"}
_MAGNIFYING |= {"eq", "ne", "lt", "le", "gt", "ge"}
_DTYPE_NAMES = {torch.bool: "boolean"}


def plan_for(graph: Graph, uses_rules: bool = True) -> "Plan":
    """Returns the graph's plan. Without `uses_rules`, torch runs every operation, as it did for the recording."""
    key = (graph.digest, uses_rules)
    with _plans_lock:
        _plans[key] = plan = _plans.pop(key, None) or Plan(graph, uses_rules)
        if len(_plans) > _KEPT_PLANS:
            del _plans[next(iter(_plans))]
    return plan


class Plan:
    """`tasks[:first_end]` are the graph's first part, those up to `end` its second, and the rest undo its changes."""

    def __init__(self, graph: Graph, uses_rules: bool, can_undo: bool = True) -> None:
        builder = Builder(graph)
        node_count, _, result_count = graph.second_part or (len(graph.nodes), None, None)
        lower(graph, builder, range(node_count), uses_rules)
        early_results = [builder.as_recorded(view) for view in graph.results[:result_count]]
        boundary = len(builder.tasks)
        lower(graph, builder, range(node_count, len(graph.nodes)), uses_rules)
        self.results = early_results + [builder.as_recorded(view) for view in graph.results[len(early_results) :]]
        first, second = builder.tasks[:boundary], builder.tasks[boundary:]

        written = dict.fromkeys(view for task in builder.tasks for view in task.writes)
        externals = set(graph.externals)
        saving, undoing = _backups(builder, [view for view in written if can_undo and view.buffer in externals])
        changed_buffers = {view.buffer for view in written}
        self.changed_inputs = {place: view for place, view in enumerate(graph.inputs) if view.buffer in changed_buffers}
        changed_inputs = list(self.changed_inputs.values())
        lasting = externals | {view.buffer for view in (*self.results, *changed_inputs)}
        second = _scheduled(second, lasting)
        first = _scheduled(first, lasting | _buffers_read(second))
        if any(node.draws for node in graph.nodes):
            saving.append(SaveGenerators(0, [], []))
        first = saving + first

        self.tasks = first + second + undoing
        self.first_end = len(first)
        self.end = len(first) + len(second)
        self.read_in_second_part = _buffers_read(second)
        self.buffer_bytes = builder.buffer_bytes
        self.scalars = builder.scalars
        calls_torch = any(isinstance(task, Call) for task in self.tasks)
        self.magnifies_subnormals = calls_torch or any(map(_magnifies_subnormals, graph.nodes))
        self.names = [["backup"]] * len(saving) + [
            _names_of(task, graph) for task in self.tasks[len(saving) : self.end]
        ]
        self.instructions = [_instruction(task) for task in self.tasks]
        lifetimes = self._lifetimes(*self._callers_needs(graph, changed_inputs))
        for buffer in (*externals, self.scalars):
            lifetimes.pop(buffer, None)
        overwrites = [task.may_overwrite if isinstance(task, Kernel) else () for task in self.tasks]
        self.offsets, self.arena_bytes = place_buffers(lifetimes, self.buffer_bytes, overwrites)

    def _callers_needs(self, graph: Graph, changed_inputs: list[View]) -> tuple[dict[int, int], dict[int, int]]:
        """Returns the task at which the caller writes each input, and the one until which it may read each result."""
        _, input_count, result_count = graph.second_part or (0, len(graph.inputs), len(self.results))
        starts = {view.buffer: self.first_end for view in graph.inputs[input_count:]}
        starts |= {view.buffer: -1 for view in graph.inputs[:input_count]}
        compared = graph.inputs[:input_count] if graph.second_part else ()  # with the caller's, before the second part
        ends = {view.buffer: self.first_end + 1 for view in (*self.results[:result_count], *compared)}
        ends |= {view.buffer: len(self.tasks) for view in (*self.results[result_count:], *changed_inputs)}
        return starts, ends

    def _lifetimes(self, starts: dict[int, int], ends: dict[int, int]) -> dict[int, tuple[int, int]]:
        """Returns the first and the last task that needs each buffer. Some are needed from `starts` or until `ends`."""
        first = dict(starts)
        last = dict(starts)
        for place, task in enumerate(self.tasks):
            for view in (*task.reads, *task.writes):
                first.setdefault(view.buffer, place)
                last[view.buffer] = place
        for buffer, end in ends.items():
            first.setdefault(buffer, end)
            last[buffer] = max(last.get(buffer, end), end)
        return {buffer: (start, last[buffer]) for buffer, start in first.items()}


def _backups(builder: Builder, changed: Sequence[View]) -> tuple[list[Task], list[Task]]:
    """Returns the tasks that save what a pass changes for good, such as statistics, and those that restore it."""
    saving: list[Task] = []
    undoing: list[Task] = []
    for buffer in dict.fromkeys(view.buffer for view in changed):
        views = [view for view in changed if view.buffer == buffer and view.numel]
        if not views:
            continue
        start = min(view.offset * view.dtype.itemsize for view in views)
        end = max(view.end * view.dtype.itemsize for view in views)
        live = View(buffer, torch.uint8, start, (end - start,), (1,))
        backup = builder.temporary(live.shape, live.dtype)
        saving.append(Kernel(0, [live], [backup], "copy", [live], [backup]))
        undoing.append(Kernel(0, [backup], [live], "copy", [backup], [live]))
    return saving, undoing


def _buffers_read(tasks: Sequence[Task]) -> set[int]:
    return {view.buffer for task in tasks for view in task.reads}


def _scheduled(tasks: Sequence[Task], lasting: set[int]) -> list[Task]:
    """Returns the kernels and calls that leave the right values in the `lasting` buffers."""
    needed = set(lasting)
    scheduled: list[Task] = []
    for entry in reversed(fuse(join_epilogues(without_dead_tasks(tasks, lasting), lasting))):
        task = loop_kernel(entry, needed) if isinstance(entry, LoopGroup) else entry
        if task:
            needed.update(view.buffer for view in task.reads)
            scheduled.append(task)
    return scheduled[::-1]


def _magnifies_subnormals(node: Node) -> bool:
    name = node.name.removesuffix("_")
    is_conversion = name == "_to_copy" and node.kwargs.get("dtype") is torch.bool
    operands = node.args[1:2] if name == "div" else node.args[:1] if is_conversion or name in _MAGNIFYING else ()
    return any(type(each) is View and each.dtype.is_floating_point for each in operands)


def _names_of(task: Task, graph: Graph) -> list[str]:
    """Returns the names of the operations that a task stands for."""
    origins = task.origins if isinstance(task, Kernel) and task.origins else [task.origin]
    return list(dict.fromkeys(graph.nodes[origin].name.strip("_") for origin in origins))


def _instruction(task: Task) -> core.Instruction:
    if not isinstance(task, Kernel):
        return core.Instruction("call", [], [], [], [])
    return core.Instruction(
        task.name, [*map(_view, task.operands)], [*map(_view, task.results)], task.integers, task.numbers
    )


def _view(view: View | None) -> core.View:
    if view is None:
        return core.View()
    dtype = core.DType[_DTYPE_NAMES.get(view.dtype) or str(view.dtype).removeprefix("torch.")]
    return core.View(view.buffer, dtype, view.offset, view.shape, view.strides)
