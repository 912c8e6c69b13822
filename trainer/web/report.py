"""One HTML page about runs, with nothing to fetch and no script."""

import base64
import io
import math
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from trainer.analysis.pictures import new_figure, sample_grid
from trainer.core.errors import UsageError, import_extra
from trainer.registry.plain import shown
from trainer.storage import records
from trainer.storage.finding import model_file
from trainer.storage.folders import is_run
from trainer.storage.headers import header_of
from trainer.storage.metrics import read_metrics

_MOST_CURVES, _MOST_POINTS, _MOST_NUMBERED = 36, 2000, 20
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1180px; margin: 2em auto; padding: 0 1em; color: #222 }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ddd } img { max-width: 100%; vertical-align: top }
table { border-collapse: collapse } th, td { padding: .2em 1.5em .2em 0; text-align: left; overflow-wrap: anywhere }
td { font-variant-numeric: tabular-nums } tr + tr { border-top: 1px solid #eee }
figure { display: inline-block; margin: 0 1em 1em 0 }
"""


class _Run:
    def __init__(self, folder: Path) -> None:
        if not is_run(folder):
            raise UsageError(f"{folder} is not a run folder; give one such as runs/001")
        self.name, self.folder = str(folder), folder
        self.rows, self.summary = list(read_metrics(folder)), records.summary(folder)
        self.config: dict[str, Any] = {}
        self.labels: list[Any] = []
        with suppress(OSError, ValueError):  # a run made in Python has no config
            self.config = _flat(tomllib.loads((folder / "config.toml").read_text(encoding="utf-8")))
        with suppress(UsageError):
            self.labels = (header_of(model_file(folder)) or {}).get("labels") or []


def _flat(table: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(table, list) and table and all(isinstance(item, dict) for item in table):
        table = {item.get("name", position): item for position, item in enumerate(table)}
    if not isinstance(table, dict):
        return {prefix[:-1]: table}
    return {path: v for key, item in table.items() for path, v in _flat(item, f"{prefix}{key}.").items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}>{escape('' if cell is None else shown(cell))}</{tag}>" for cell in cells)
            + "</tr>"
        )

    body = "".join(line(row, "td") for row in rows)
    return f"<table>{line(head, 'th')}{body}</table>" if body else ""


def _compared(runs: list[_Run], values: list[dict[str, Any]], keys: Iterable[str], what: str) -> str:
    return _table(
        [what, *(run.name for run in runs)], ([key, *(v.get(key) for v in values)] for key in dict.fromkeys(keys))
    )


def _picture(figure: Any, caption: str) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    return f'<figure><figcaption>{escape(caption)}</figcaption><img alt="{escape(caption)}" src="{source}"></figure>'


def _curves(runs: list[_Run]) -> str:
    logged = (
        key
        for run in runs
        for row in run.rows
        for key, v in row.items()
        if _is_number(v) and key not in row.get("run.edited", ())
    )
    keys = [key for key in dict.fromkeys(logged) if not key.startswith("run.")]
    keys.sort(key=lambda key: (not key.startswith("train."), not key.startswith("scores.")))
    if not keys:
        return ""
    count = min(len(keys), _MOST_CURVES)
    figure, lines = new_figure(12, 2.9 * math.ceil(count / 3) + 0.4), {}
    for position, key in enumerate(keys[:count]):
        axes = figure.add_subplot(math.ceil(count / 3), 3, position + 1, title=key, xlabel="step")
        axes.grid(alpha=0.25)
        axes.set_xlim(0, 1.02 * max(1, *(row["run.step"] for run in runs for row in run.rows[-1:])))
        axes.locator_params(axis="x", nbins=5)
        for number, run in enumerate(runs):
            points = [(row["run.step"], row[key]) for row in run.rows if _is_number(row.get(key))]
            points = points[:-1][:: len(points) // _MOST_POINTS + 1] + points[-1:]
            if points:
                (lines[run.name],) = axes.plot(
                    *zip(*points, strict=True), color=f"C{number}", marker="." if len(points) < 30 else ""
                )
            for row in (row for row in run.rows if "run.edited" in row):
                axes.axvline(row["run.step"], color=f"C{number}", linestyle=":")
    figure.legend(lines.values(), lines, loc="outside upper left", ncols=4, frameon=False)
    edits = [
        (run.name, row["run.step"], key, row.get(key))
        for run in runs
        for row in run.rows
        for key in row.get("run.edited", ())
    ]
    notes = ["Dotted lines mark the live edits listed below."] * bool(edits) + [
        f"The first {count} of {len(keys)} keys."
    ] * (count < len(keys))
    return _picture(figure, " ".join(notes)) + _table(["run", "step", "live edit", "value"], edits)


def _matrices(run: _Run) -> str:
    pictures = []
    for key, value in run.summary.items():
        is_square = (
            isinstance(value, list) and value and all(isinstance(r, list) and len(r) == len(value) for r in value)
        )
        if not (key.startswith("scores.") and is_square and all(_is_number(cell) for row in value for cell in row)):
            continue
        counts, figure = np.array(value), new_figure(5.6, 5)
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        axes.imshow(counts, cmap="Blues")
        if len(counts) <= _MOST_NUMBERED:
            names = [str(name)[:20] for name in (run.labels if len(run.labels) == len(counts) else range(len(counts)))]
            slant = {"rotation": 40, "ha": "right"} if max(map(len, names)) > 3 else {}
            axes.set_xticks(range(len(counts)), names, **slant)
            axes.set_yticks(range(len(counts)), names)
            for (y, x), cell in np.ndenumerate(counts):
                axes.text(
                    x, y, f"{cell:g}", ha="center", va="center", color="white" if 2 * cell > counts.max() else "black"
                )
        pictures.append(_picture(figure, f"{run.name}: {key}"))
    return "".join(pictures)


def _maximised(run: _Run) -> str:
    newest = {path.stem.rpartition("-")[0]: path for path in sorted(run.folder.glob("maximised/*-*.npz"))}
    pictures = []
    for name, path in newest.items():
        with np.load(path, allow_pickle=False) as saved:
            figure = sample_grid(saved["network_input"][:50], saved["title"][:50].tolist())
        pictures.append(
            _picture(figure, f"{run.name}: {name}, at step {path.stem.rpartition('-')[2].lstrip('0') or 0}")
        )
    return "".join(pictures)


def page(folders: Sequence[Path]) -> str:
    runs = [_Run(folder) for folder in folders]
    summaries, configs = [run.summary for run in runs], [run.config for run in runs]
    scores = [
        key for each in summaries for key, value in each.items() if key.startswith("scores.") and _is_number(value)
    ]
    facts = [
        "train.epoch_loss",
        "run.step",
        "run.epoch",
        "run.engine",
        "run.stop_reason",
        "run.exported",
        "run.failure",
    ]
    facts = [key for key in facts if any(each.get(key) is not None for each in summaries)]
    times = [
        {"(training)": each.get("run.train_seconds")}
        | {k.rpartition(".")[2]: v for k, v in each.items() if k.startswith("run.hook_seconds.")}
        for each in summaries
    ]
    times = [{name: f"{value:.3f}" for name, value in each.items() if _is_number(value)} for each in times]
    differing = [key for each in configs for key in each if any(other.get(key) != each[key] for other in configs)]
    with import_extra("matplotlib", "plots").rc_context({"text.parse_math": False, "axes.titlesize": 11}):
        sections = {
            "Final scores": _compared(runs, summaries, scores + facts, "key"),
            "Curves": _curves(runs),
            "Confusion matrices": "".join(map(_matrices, runs)),
            "Maximised inputs": "".join(map(_maximised, runs)),
            "Seconds in each hook": _compared(runs, times, (name for each in times for name in each), "hook"),
            "Config differences": _compared(runs, configs, differing, "key") or "<p>None.</p>" * (len(runs) > 1),
        }
    title = escape(", ".join(run.name for run in runs))
    body = "".join(f"<h2>{heading}</h2>\n{content}\n" for heading, content in sections.items() if content)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en">{head}\n<h1>{title}</h1>\n{body}</html>\n'
