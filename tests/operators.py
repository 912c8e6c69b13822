"""Runs one of the extension's operators on torch's tensors, with no recording or planning."""

import torch

from trainer.native import core


def executable(name, reads, writes, integers=(), numbers=()):
    """A program of one instruction, which is bound to the tensors. None stands for one that is left out."""
    storages = []

    def view(tensor):
        if tensor is None:
            return core.View()
        storages.append(tensor.untyped_storage())
        dtype = core.DType[str(tensor.dtype).removeprefix("torch.").replace("bool", "boolean")]
        return core.View(len(storages) - 1, dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    instruction = core.Instruction(name, [*map(view, reads)], [*map(view, writes)], integers, numbers)
    program = core.Executable([instruction], [each.nbytes() for each in storages], False)
    program.bind([each.data_ptr() for each in storages])
    return program


def run_operator(name, reads, writes, integers=(), numbers=()):
    """Returns whether it succeeded. It runs on three threads and then on one, which must give the same bits."""
    program = executable(name, reads, writes, integers, numbers)
    written = [each for each in writes if each is not None]
    before = [each.clone() for each in written]
    if program.run(0, 1, (0, 0, 0), 3, None) >= 0:
        return False
    first = [each.clone() for each in written]
    for each, old in zip(written, before, strict=True):
        each.copy_(old)
    assert program.run(0, 1, (0, 0, 0), 1, None) < 0
    torch.testing.assert_close(written, first, rtol=0, atol=0, equal_nan=True)
    return True
