"""Has a matrix product do the simple loop that follows it, while its results are still in registers."""

from collections import Counter
from collections.abc import Collection, Sequence

from trainer.native.graph import View
from trainer.native.planning.expressions import Value
from trainer.native.planning.tasks import Kernel, Loop, Task, merged_axes


def join_epilogues(tasks: Sequence[Task], lasting: Collection[int]) -> list[Task]:
    """Returns the tasks, without each ReLU or ReLU's gradient that the product before it can do."""
    readers = Counter(buffer for task in tasks for buffer in {view.buffer for view in task.reads})
    writers = Counter(view.buffer for task in tasks for view in task.writes)
    joined: list[Task] = []
    products: dict[int, int] = {}  # the place in `joined` of the product that writes each buffer
    written_at: dict[int, int] = {}  # the place of the last task that writes each buffer
    for task in tasks:
        if isinstance(task, Loop) and task.ending == "store" and task.value.op in ("maximum", "gate"):
            source = _flat_load(task.value.operands[0], task)
            place = products.get(source.buffer) if source else None
            if source and place is not None and place == written_at[source.buffer]:
                target = task.writes[0]
                is_in_place = target == source and not any(
                    source.buffer == v.buffer for t in joined[place + 1 :] for v in t.reads
                )
                is_only_reader = (
                    readers[source.buffer] == 1 and source.buffer not in lasting and writers[target.buffer] == 1
                )
                is_ready = all(written_at.get(view.buffer, -1) <= place for view in task.reads)
                is_new = target.buffer not in lasting or is_in_place
                if (is_in_place or is_only_reader) and is_ready and is_new and _join(joined[place], task, source):
                    del products[source.buffer]
                    written_at[target.buffer] = place
                    continue
        if isinstance(task, Kernel) and task.name == "matmul":
            products[task.writes[0].buffer] = len(joined)
        written_at |= {view.buffer: len(joined) for view in task.writes}
        joined.append(task)
    return joined


def _flat_load(value: Value, loop: Loop) -> View | None:
    """Returns the view that a value loads, if that is laid out just as the loop's dense result is."""
    target = loop.writes[0]
    is_alike = value.op == "load" and value.source[1:] == target[1:] and target.is_dense()
    return value.source if is_alike else None


def _join(product: Task, loop: Loop, source: View) -> bool:
    assert isinstance(product, Kernel)
    result = product.writes[0]
    ordered = result.permute(result.order)
    is_whole = merged_axes([*zip(ordered.shape, ordered.strides, strict=True)]) == ((source.numel, 1),)
    if not is_whole or result[:3] != source[:3]:
        return False
    other = loop.value.operands[1]
    if loop.value.op == "gate":
        if not (gate := _flat_load(other, loop)):
            return False
        product.operands[3] = result._replace(buffer=gate.buffer)
        product.reads.append(gate)
    elif other.op == "number" and other.source == 0:
        product.integers = [1]
    else:
        return False
    product.writes = [result._replace(buffer=loop.writes[0].buffer)]
    product.results = [*product.writes]
    return True
