"""Works out from one worker's evidence whether rows, a hook or the rate made a step go wrong, and puts it in words."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from trainer.core.names import listed
from trainer.data.batching.batch import Batch
from trainer.engines.spikes import Series, Usual
from trainer.engines.step import Step
from trainer.rewinding.evidence import Evidence, Meddling, Weights, relative_moves
from trainer.rewinding.probes import BadOperation, Measure, Probe, largest_value, rows_of

_CONTROL_ROWS = 64
_OUTLIER = 10  # times the largest usual value
_LARGE_OUTPUT = 4
_MOST_HALVINGS = 20


@dataclass
class Finding:
    step: int | None
    rows: list[int] = field(default_factory=list)
    layer: str | None = None
    causes: list[str] = field(default_factory=list)  # sentences
    advice: list[str] = field(default_factory=list)
    blames_batch: bool = False
    is_unusual: bool = True  # False on a worker whose own part of the step was ordinary
    size: float = 0.0  # of this worker's loss or gradient
    changed_at: int | None = None  # the step after which a hook or an edit did the harm
    changed_key: str = ""  # what it changed
    safe_share: float | None = None  # of the last update, which would have done none


class Investigation:
    """`usual` is for the loss or the gradient norm, whichever went wrong. It is None at a run's first step."""

    def __init__(self, step: Step, evidence: Evidence, measure: Measure, usual: Usual | None) -> None:
        self._probe = Probe(step)
        self._evidence = evidence
        self._measure = measure
        self._usual = usual
        self._batches = evidence.batches[evidence.step]
        self._controls = [each for number, kept in evidence.batches.items() if number < evidence.step for each in kept]
        self._weights = evidence.weights[evidence.step]
        self._old_weights = evidence.weights[min(evidence.weights)]
        self._finding = Finding(evidence.step)

    def run(self) -> Finding:
        finding = self._finding
        size = finding.size = self._size(self._batches)
        limit = self._limit(size)
        meddlings = self._evidence.meddlings
        if inside := [each for each in meddlings if each.is_inside_step and each.step == self._evidence.step - 1]:
            self._blame_meddling(inside[0])
        elif size <= limit:
            finding.is_unusual = False
        elif self._is_batch_at_fault(size, limit):
            self._blame_batch()
        else:
            finding.causes.append(
                "No row is to blame." + " Batches that had been fine go wrong too." * bool(self._controls)
            )
            if earlier := [each for each in meddlings if not each.is_inside_step]:
                self._blame_meddling(earlier[-1])
            self._blame_update(is_only_cause=not earlier)
        if finding.is_unusual:
            self._find_layer(size)
        return finding

    def _size(self, batches: list[Batch], weights: Weights | None = None) -> float:
        self._probe.use(weights or self._weights)
        return self._probe.size(batches, self._measure)

    def _limit(self, size: float) -> float:
        """Returns the size up to which a batch counts as fine."""
        if not self._usual:
            return -math.inf
        return self._usual.value + max(self._usual.margin / 2, min(self._usual.margin, (size - self._usual.value) / 2))

    def _is_batch_at_fault(self, size: float, limit: float) -> bool:
        """It is if the batches before it are still fine, and it would have gone wrong on earlier weights too."""
        if not (self._controls and self._usual):
            return True
        if np.median([self._size([each]) for each in self._controls]) > limit:
            return False
        if math.isinf(size) or self._has_huge_values():  # Earlier weights may have got a huge row right by chance.
            return True
        return self._size(self._batches, self._old_weights) > (self._usual.value + limit) / 2

    def _has_huge_values(self) -> bool:
        def largest(batches: list[Batch]) -> float:
            return largest_value([(each.inputs, each.targets) for each in batches])

        return largest(self._batches) > _OUTLIER * largest(self._controls)

    # Rows.

    def _blame_batch(self) -> None:
        finding = self._finding
        evidence = self._evidence
        self._probe.use(self._weights)
        rows = list(rows_of(self._batches))
        controls = list(itertools.islice(rows_of(self._controls), _CONTROL_ROWS))
        sizes = np.array(self._probe.row_sizes(rows, self._measure))
        places = _worst_rows(sizes, np.array(self._probe.row_sizes(controls, self._measure)))
        finding.blames_batch = bool(places or self._controls)
        if not places:
            whole = f"The batch as a whole is at fault, but no single row of it stands out. It had {evidence.place}."
            finding.causes.append(whole if self._controls else "No row is to blame: none of them stands out.")
            return
        if evidence.rows is not None and len(evidence.rows) == len(rows):
            finding.rows = [evidence.rows[place] for place in places]
            names = f"{'rows' if len(places) > 1 else 'row'} {listed(finding.rows, 12)} (counted from 0)"
        else:
            names = f"{'samples' if len(places) > 1 else 'sample'} {listed(places, 12)} of {evidence.place}"
        others = [each for place, each in enumerate(rows) if place not in places] + controls
        finding.causes.append(f"The cause is {names}{', the worst first' * (len(places) > 1)}.")
        self._describe_row(rows[places[0]], sizes[places[0]], others)

    def _describe_row(self, row: Batch, size: float, others: list[Batch]) -> None:
        finding = self._finding
        what = "loss" if self._measure == "loss" else "gradient norm"
        subject = "That row" if len(finding.rows) == 1 else "The worst"
        alone = (
            f"{subject} alone has a {what} of {size:.3g}" if math.isfinite(size) else f"{subject} fails by itself too"
        )
        for name in ("inputs", "targets"):
            own = largest_value(getattr(row, name))
            usual = max((largest_value(getattr(each, name)) for each in others), default=own)
            if math.isinf(own) or own > _LARGE_OUTPUT * usual:
                how = (
                    "are not all finite" if math.isinf(own) else f"reach {own:.3g}, and those of other rows {usual:.3g}"
                )
                finding.causes.append(f"{alone}. Its {name} {how}.")
                finding.advice.append(
                    "Look for a wrong unit or a code for a missing value in those rows, and mend or remove them."
                )
                return
        finding.causes.append(f"{alone}. Its values are of the usual size.")
        finding.advice.append("Check the labels of those rows." if math.isfinite(size) else "Check those rows.")

    # Hooks, edits and the rate.

    def _blame_meddling(self, meddling: Meddling) -> None:
        finding = self._finding
        when = f"In step {meddling.step + 1:,}" if meddling.is_inside_step else f"After step {meddling.step:,}"
        opening = "No row is to blame. " * meddling.is_inside_step
        finding.causes.append(f"{opening}{when}, {meddling.who} {meddling.text}.")
        finding.changed_at = meddling.step
        finding.changed_key = meddling.key
        finding.blames_batch = meddling.is_inside_step
        if meddling.key.startswith(("layers.", "grads.")):
            finding.layer = f"layers.{meddling.key.partition('.')[2]}".rpartition(".")[0]
        if meddling.who.startswith("hook"):
            finding.advice.append(f"Mend {meddling.who}, or make its change smaller.")
        else:
            finding.advice.append(f"Set {meddling.key} back, or change it by less.")

    def _blame_update(self, is_only_cause: bool) -> None:
        """Finds how much of the last update the loss would have borne."""
        finding = self._finding
        evidence = self._evidence
        before = evidence.weights.get(evidence.step - 1, self._weights)
        assert self._usual
        limit = max(self._size(self._batches, before), self._usual.value) + self._usual.margin / 100
        for share in (0.5**count for count in range(1, _MOST_HALVINGS)):
            weights = {
                name: old + share * (self._weights[name] - old) if old.is_floating_point() else old
                for name, old in before.items()
            }
            if self._size(self._batches, weights) <= limit:
                finding.safe_share = share
                break
        if not is_only_cause:
            return
        text = f"The update of step {evidence.step - 1:,}, at a rate of {evidence.rate:.3g}, went too far"
        if finding.safe_share:
            finding.causes.append(f"{text}: 1/{1 / finding.safe_share:.0f} of it would have done no harm.")
            finding.advice.append(
                f"Try a lower rate, such as {evidence.rate * finding.safe_share / 2:.2g}, or a warm-up, or clip_norm."
            )
        else:
            finding.causes.append(f"{text}, or has added to what earlier ones did.")
            finding.advice.append(f"Try a lower rate, such as {evidence.rate / 10:.2g}, or a warm-up, or clip_norm.")

    # The layer.

    def _find_layer(self, size: float) -> None:
        finding = self._finding
        probe = self._probe
        probe.use(self._old_weights)
        usual = probe.output_sizes(self._controls) if self._controls else {}
        probe.use(self._weights)
        sizes = probe.output_sizes(self._batches)
        grown = [name for name, each in sizes.items() if each > _LARGE_OUTPUT * usual.get(name, math.inf) > 0]
        operation = probe.first_bad_operation(self._batches) if math.isinf(size) else None
        if operation and not (grown and operation.largest > 1e10):
            finding.layer = finding.layer or operation.layer
            self._describe_operation(operation)
        elif finding.layer:
            return
        elif grown:
            name = finding.layer = grown[0]
            finding.causes.append(
                f"It began in {name}, whose output reached {sizes[name]:.3g}, from {usual[name]:.3g}."
            )
        elif finding.blames_batch or not self._controls:
            finding.layer = next((name for name, each in sizes.items() if math.isinf(each)), "loss")
            reason = ", as every layer's output is of the usual size" if finding.layer == "loss" and usual else ""
            finding.causes.append(f"It began in {_named(finding.layer)}{reason}.")
        elif moves := relative_moves(self._old_weights, self._weights):
            name, share = next(iter(moves.items()))
            finding.layer = f"layers.{name}".rpartition(".")[0]
            finding.causes.append(f"Of all weights, layers.{name} had moved the most: by {share:.2g} times its norm.")

    def _describe_operation(self, operation: BadOperation) -> None:
        finding = self._finding
        name = f"the gradient of {operation.name}" if operation.is_backward else operation.name
        place = _named(operation.layer) + (f" ({operation.line})" if operation.line else "")
        if (
            operation.has_negative
            and operation.name.startswith(("log", "sqrt", "rsqrt", "pow"))
            and not operation.is_backward
        ):
            operand = "a negative number"
        elif operation.smallest == 0 and operation.largest < 1e10 and operation.name != "exp":
            operand = "zero"
        else:
            operand = f"values of up to {operation.largest:.3g}"
        finding.causes.append(f"It began in {place}, where {name} was given {operand}, and its result is not finite.")
        if operand.startswith("values"):
            finding.advice.append(f"Limit what {operation.name} is given, as with clamp or a norm before it.")
        else:
            finding.advice.insert(
                0,
                f"Keep what {operation.name} is given away from {operand.removeprefix('a ')}, as with clamp(min=1e-6).",
            )
            finding.advice[1:] = [each for each in finding.advice[1:] if not each.startswith("Try a lower")]


def _named(layer: str) -> str:
    return {"loss": "the loss", "network": "the network's own forward"}.get(layer, layer)


def _worst_rows(sizes: Series, controls: Series) -> list[int]:
    """Returns the fewest places without which the rest are about as the `controls`, the worst first."""
    order = [int(each) for each in np.argsort(-sizes, kind="stable")]
    failing = int(np.isinf(sizes).sum())
    if not len(controls):
        controls = sizes[sizes <= np.median(sizes)] if failing < len(sizes) / 2 else sizes[np.isfinite(sizes)]
    if np.isinf(controls).any() or not len(controls):
        return []
    if failing:
        return order[:failing]
    usual = float(controls.mean())
    if sizes.mean() - usual <= max(abs(usual) / 2, 3 * controls.std() / math.sqrt(len(sizes))):
        return []
    bearable = usual + (sizes.mean() - usual) / 10
    count = next((count for count in range(1, len(sizes)) if sizes[order[count:]].mean() <= bearable), len(sizes))
    outliers = int((sizes > usual + _OUTLIER * max(controls.max() - usual, abs(usual))).sum())
    return order[: max(count, outliers)]
