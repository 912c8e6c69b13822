"""What a gradient check found, as a table, Markdown or JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.core.names import counted, listed

_STATISTICS = ("min", "mean", "std", "max")


def _errors(implemented: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    absolute, scale = (implemented - measured).abs(), implemented.abs() + measured.abs()
    return absolute, torch.where(scale == 0, 0, absolute / scale)


@dataclass(frozen=True)
class Tolerance:
    probe: float
    relative: float
    absolute: float

    def fails(self, implemented: Tensor, measured: Tensor) -> Tensor:
        absolute, relative = _errors(implemented, measured)
        return ~((absolute <= self.absolute) | (relative <= self.relative))  # so that NaN fails


@dataclass
class Comparison:
    """One tensor's derivatives, [output, probe]. A probe's place is an index, or None for a direction."""

    part: str
    name: str
    is_full: bool
    places: list[tuple[int, ...] | None]
    implemented: Tensor
    measured: Tensor
    failed: Tensor
    inconclusive: Tensor


def _summary(comparisons: list[Comparison]) -> dict[str, Any]:
    def joined(name: str) -> Tensor:
        return torch.cat([getattr(each, name).flatten() for each in comparisons])

    implemented, measured, failed, is_counted = (
        joined("implemented"),
        joined("measured"),
        joined("failed"),
        ~joined("inconclusive"),
    )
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
    at = worst = int(torch.where(failed if failed.any() else is_counted, absolute.nan_to_num(torch.inf), -1).argmax())
    for each in comparisons:
        if at < each.failed.numel():
            break
        at -= each.failed.numel()
    output, probe = divmod(at, len(each.places))
    values = {"implemented": float(implemented[worst]), "measured": float(measured[worst])}
    return summary | {"worst": {"tensor": each.name, "output": output, "index": each.places[probe], **values}}


@dataclass(repr=False)
class Report:
    """`culprits` are the layers that fail when checked alone: `network.self` for its own forward."""

    tolerance: Tolerance
    verbose: bool = False
    comparisons: list[Comparison] = field(default_factory=list)
    findings: dict[str, list[str]] = field(default_factory=dict)  # of the frozen and alive parts
    skipped: list[str] = field(default_factory=list)
    culprits: list[str] = field(default_factory=list)

    def add_finding(self, part: str, faults: dict[str, list[str]]) -> None:
        self.findings[part] = [f"{name} {fault}" for fault, names in faults.items() for name in names]

    @property
    def failures(self) -> list[str]:
        """The tensors whose derivatives are wrong."""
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
            "passed": self.passed, "culprits": self.culprits, "tensors": tensors, "total": total,
            "findings": self.findings, "skipped": self.skipped, "tolerance": vars(self.tolerance),
        }  # fmt: skip

    def to_json(self) -> str:
        """NaN and infinity are null."""
        return json.dumps(json.loads(json.dumps(self.to_dict()), parse_constant=lambda _: None), indent=2)

    def _rows(self, statistics: tuple[str, ...]) -> list[list[str]]:
        content = self.to_dict()
        columns = [(kind, name) for kind in ("absolute", "relative") for name in statistics]
        rows = [["tensor", "count", "failed", "kinks", *(f"{kind[:3]} {name}" for kind, name in columns)]]
        for row in content["tensors"] + (
            [content["total"] | {"name": "total", "full": True}] if content["total"] else []
        ):
            counts = [f"{row['count']:,}{'' if row['full'] else '*'}", f"{row['failed']:,}", f"{row['inconclusive']:,}"]
            rows.append([row["name"], *counts, *(f"{row[k][n]:.1e}" if k in row else "" for k, n in columns)])
        return rows

    def _notes(self) -> list[str]:
        notes = ["* sampled elements and random directions"] * any(not each.is_full for each in self.comparisons)
        shown = [[each] for each in self.comparisons if self.verbose or each.failed.any()]
        for group in shown or [self.comparisons] * bool(self.comparisons):
            if worst := _summary(group).get("worst"):
                place = "along a random direction" if worst["index"] is None else f"at {list(worst['index'])}"
                values = f"implemented {worst['implemented']:.7g}, measured {worst['measured']:.7g}"
                notes.append(f"worst of {worst['tensor']}, {place}: {values}")
        notes += [f"{part}: {listed(faults, 20) or 'passed'}" for part, faults in self.findings.items()]
        return [*notes, *(f"skipped: {reason}" for reason in self.skipped), self.verdict]

    def _details(self) -> list[str]:
        shown = self.comparisons if self.verbose else []
        return [f"{each.name}, {name}:\n{matrix.numpy()}" for each in shown for name, matrix in _matrices(each).items()]

    def to_markdown(self) -> str:
        head, *rows = self._rows(_STATISTICS)
        lines = [head, ["---"] + ["---:"] * (len(head) - 1), *([f"`{row[0]}`", *row[1:]] for row in rows)]
        table = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
        notes = "\n".join("- " + note.replace("*", "\\*").replace("<", "\\<") for note in self._notes())
        return "\n\n".join([table, notes, *(f"```\n{detail}\n```" for detail in self._details())]) + "\n"

    def __repr__(self) -> str:
        rows = self._rows(_STATISTICS if self.verbose else ("mean", "max"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*self._details(), *table, "", *self._notes()])


def _matrices(each: Comparison) -> dict[str, Tensor]:
    return {"implemented": each.implemented, "measured": each.measured, "difference": each.implemented - each.measured}
