"""What a gradient check found, as a table, Markdown or JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.core.names import counted, listed

_STATISTICS = ("min", "mean", "std", "max")


def _errors(implemented: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the absolute and the relative errors."""
    absolute = (implemented - measured).abs()
    scale = implemented.abs() + measured.abs()
    return absolute, torch.where(scale == 0, 0, absolute / scale)


@dataclass(frozen=True)
class Tolerance:
    """A derivative passes if either its relative or its absolute error is within these limits."""

    probe: float  # the step of the central differences
    relative: float
    absolute: float

    def fails(self, implemented: Tensor, measured: Tensor) -> Tensor:
        absolute, relative = _errors(implemented, measured)
        return ~((absolute <= self.absolute) | (relative <= self.relative))  # Written so that NaN fails.


@dataclass
class Comparison:
    """One tensor's derivatives by autograd and by central differences. Each matrix is [output, probe]."""

    part: str
    name: str
    is_full: bool
    places: list[tuple[int, ...] | None]  # each probe's index in the tensor, or None for a random direction
    implemented: Tensor
    measured: Tensor
    failed: Tensor
    inconclusive: Tensor  # true where a kink explains the difference


def _summary(comparisons: list[Comparison]) -> dict[str, Any]:
    """Returns the counts, the statistics of the errors, and the worst derivative. Inconclusive ones are left out."""
    implemented = torch.cat([each.implemented.flatten() for each in comparisons])
    measured = torch.cat([each.measured.flatten() for each in comparisons])
    failed = torch.cat([each.failed.flatten() for each in comparisons])
    is_counted = ~torch.cat([each.inconclusive.flatten() for each in comparisons])
    summary: dict[str, Any] = {
        "count": int(is_counted.sum()),
        "failed": int(failed.sum()),
        "inconclusive": int((~is_counted).sum()),
    }
    if not is_counted.any():
        return summary
    absolute, relative = _errors(implemented, measured)
    for kind, errors in (("absolute", absolute[is_counted]), ("relative", relative[is_counted])):
        numbers = (errors.min(), errors.mean(), errors.std(correction=0), errors.max())
        summary[kind] = dict(zip(_STATISTICS, map(float, numbers), strict=True))
    candidates = failed if failed.any() else is_counted
    worst = int(torch.where(candidates, absolute.nan_to_num(torch.inf), -1).argmax())
    values = {"implemented": float(implemented[worst]), "measured": float(measured[worst])}
    return summary | {"worst": _locate(comparisons, worst) | values}


def _locate(comparisons: list[Comparison], position: int) -> dict[str, Any]:
    """Returns the tensor, the output and the index at a `position` in all the comparisons' flattened derivatives."""
    for comparison in comparisons:
        if position < comparison.failed.numel():
            break
        position -= comparison.failed.numel()
    output, probe = divmod(position, len(comparison.places))
    return {"tensor": comparison.name, "output": output, "index": comparison.places[probe]}


def _markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


@dataclass(repr=False)
class Report:
    """The result of a gradient check. It is true if the check passed.

    `culprits` are the layers that fail when checked alone. `network.self` stands for the network's own forward.
    """

    tolerance: Tolerance
    verbose: bool = False
    comparisons: list[Comparison] = field(default_factory=list)
    findings: dict[str, list[str]] = field(default_factory=dict)  # the faults that the frozen and alive parts found
    skipped: list[str] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)

    def add_finding(self, part: str, faults: dict[str, list[str]]) -> None:
        self.findings[part] = [f"{name} {fault}" for fault, names in faults.items() for name in names]

    @property
    def failures(self) -> list[str]:
        """Returns the names of the tensors whose derivatives are wrong."""
        return [each.name for each in self.comparisons if each.failed.any()]

    @property
    def passed(self) -> bool:
        is_conclusive = any(not each.inconclusive.all() for each in self.comparisons)
        has_checked = is_conclusive or (bool(self.findings) and not self.comparisons)
        return has_checked and not self.failures and not any(self.findings.values())

    def __bool__(self) -> bool:
        return self.passed

    @property
    def verdict(self) -> str:
        if self.passed:
            count = sum(int((~each.inconclusive).sum()) for each in self.comparisons)
            return f"passed: {counted(count, 'derivative')} of {counted(len(self.comparisons), 'tensor')} agree"
        if self.culprits:
            names = [name.replace("network.self", "the network's own forward, or the loss") for name in self.culprits]
            return f"failed: the fault is in {listed(names)}"
        faults = [fault for faults in self.findings.values() for fault in faults]
        return f"failed: {listed(dict.fromkeys(faults)) or 'nothing could be checked'}"

    def to_dict(self) -> dict[str, Any]:
        tensors = []
        for each in self.comparisons:
            tensors.append({"part": each.part, "name": each.name, "full": each.is_full, **_summary([each])})
            if self.verbose:
                tensors[-1] |= {name: matrix.tolist() for name, matrix in _matrices(each).items()}
        total = _summary(self.comparisons) if self.comparisons else None
        return {
            "passed": self.passed,
            "culprits": self.culprits,
            "tensors": tensors,
            "total": total,
            "findings": self.findings,
            "skipped": self.skipped,
            "tolerance": vars(self.tolerance),
        }

    def to_json(self) -> str:
        """Returns `to_dict` as JSON, with null for NaN and infinity."""
        return json.dumps(json.loads(json.dumps(self.to_dict()), parse_constant=lambda _: None), indent=2)

    def _rows(self, statistics: tuple[str, ...]) -> list[list[str]]:
        """Returns the table's cells: the heading, a row for each tensor, and the total."""
        content = self.to_dict()
        columns = [(kind, name) for kind in ("absolute", "relative") for name in statistics]
        rows = [["tensor", "count", "failed", "kinks", *(f"{kind[:3]} {name}" for kind, name in columns)]]
        summaries = list(content["tensors"])
        if content["total"]:
            summaries.append(content["total"] | {"name": "total", "full": True})
        for summary in summaries:
            mark = "" if summary["full"] else "*"
            counts = [f"{summary['count']:,}{mark}", f"{summary['failed']:,}", f"{summary['inconclusive']:,}"]
            errors = [f"{summary[kind][name]:.1e}" if kind in summary else "" for kind, name in columns]
            rows.append([summary["name"], *counts, *errors])
        return rows

    def _notes(self) -> list[str]:
        """Returns the lines under the table, of which the last is the verdict."""
        notes = []
        if any(not each.is_full for each in self.comparisons):
            notes.append("* sampled elements and random directions")
        groups = [[each] for each in self.comparisons if self.verbose or each.failed.any()]
        if not groups and self.comparisons:
            groups = [self.comparisons]  # Nothing failed, so only the worst of all is shown.
        for group in groups:
            if worst := _summary(group).get("worst"):
                place = "along a random direction" if worst["index"] is None else f"at {list(worst['index'])}"
                values = f"implemented {worst['implemented']:.7g}, measured {worst['measured']:.7g}"
                notes.append(f"worst of {worst['tensor']}, {place}: {values}")
        notes += [f"{part}: {listed(faults, 20) or 'passed'}" for part, faults in self.findings.items()]
        return [*notes, *(f"skipped: {reason}" for reason in self.skipped), self.verdict]

    def _details(self) -> list[str]:
        """Returns each Jacobian as text if the report is verbose, and otherwise nothing."""
        details = []
        if self.verbose:
            for each in self.comparisons:
                details += [f"{each.name}, {name}:\n{matrix.numpy()}" for name, matrix in _matrices(each).items()]
        return details

    def to_markdown(self) -> str:
        head, *rows = self._rows(_STATISTICS)
        alignment = ["---"] + ["---:"] * (len(head) - 1)
        body = [[f"`{name}`", *numbers] for name, *numbers in rows]
        table = "\n".join(map(_markdown_row, [head, alignment, *body]))
        notes = "\n".join("- " + note.replace("*", "\\*").replace("<", "\\<") for note in self._notes())
        return "\n\n".join([table, notes, *(f"```\n{detail}\n```" for detail in self._details())]) + "\n"

    def __repr__(self) -> str:
        rows = self._rows(_STATISTICS if self.verbose else ("mean", "max"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*self._details(), *table, "", *self._notes()])


def _matrices(each: Comparison) -> dict[str, Tensor]:
    return {"implemented": each.implemented, "measured": each.measured, "difference": each.implemented - each.measured}
