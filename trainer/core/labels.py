"""The range check for class labels, which the losses and the scorers share."""

from torch import Tensor

from trainer.core.errors import UsageError


def check_labels(labels: Tensor, classes: int, ignore_index: int = -100) -> None:
    """Raises if an integer label is neither a class nor `ignore_index`. Soft labels are not checked."""
    if labels.is_floating_point():
        return
    is_out_of_range = (labels < 0) | (labels >= classes)
    invalid = labels[is_out_of_range & (labels != ignore_index)]
    if len(invalid):
        raise UsageError(
            f"the label {int(invalid.max())} is out of range for {classes} outputs, which stand for "
            f"classes 0 to {classes - 1}; mend the label, or widen the last layer"
        )
