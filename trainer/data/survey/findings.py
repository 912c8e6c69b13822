"""The results of a survey."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.data.schema import Column
from trainer.data.survey.split_choice import SplitChoice

Task = Literal["classification", "regression"]


@dataclass
class Finding:
    """What one column was found to be."""

    name: str
    role: str  # its type, or why it is left out
    note: str = ""
    column: Column | None = None  # its description, if it is a feature
    values: Any = None  # its numbers or its categories' codes, as an array


@dataclass
class Survey:
    """What a table was found to hold, and how it should be read and split."""

    rows: int  # those that have a target
    findings: list[Finding] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)  # for `[data.train]`
    labels: list[Any] | None = None
    is_multi_label: bool = False
    is_skewed: bool = False  # whether the target is an amount from 0 up with a long tail
    other_task: Task | None = None  # what a target of a few whole numbers might also be
    split: SplitChoice | None = None

    @property
    def columns(self) -> list[Column]:
        """Returns the columns that are features."""
        return [each.column for each in self.findings if each.column]
