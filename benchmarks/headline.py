"""Real jobs, beside a tuned torch loop, `torch.compile` and Lightning in the same run: `make bench`."""

import argparse
import statistics
import sys
import warnings

import contestants
from jobs import GROUPS, JOBS
from loguru import logger
from racing import empty_compile_cache, race
from workloads import machine, print_table

OURS = "hooktrainer"
LOOP = "Torch loop"
COMPILED = "torch.compile"
CHANNELS_FIRST = "Torch loop, channels first"
CONTESTANTS = {
    OURS: contestants.ours,
    LOOP: contestants.torch_loop,
    CHANNELS_FIRST: contestants.channels_first_loop,
    COMPILED: contestants.compiled_loop,
    "Lightning": contestants.lightning,
}
COLOURS = {OURS: "#1f6fb2", COMPILED: "#7c858d", "Lightning": "#c3c9ce"}


def measure(name, rounds, peers):
    """Returns the loop's milliseconds a step, each other contestant's speed over it, and their seconds to start."""
    entrants = {who: make for who, make in CONTESTANTS.items() if peers or who in (OURS, LOOP, CHANNELS_FIRST)}
    if name == "pinn":  # torch.compile cannot differentiate twice.
        entrants.pop(COMPILED, None)
    starts = {}
    times = race(JOBS[name], entrants, rounds, starts)
    loop = min(times[who] for who in (LOOP, CHANNELS_FIRST) if who in times)
    print(f"{name}: {loop / times[OURS]:.2f}x", file=sys.stderr)
    return loop / 1e3, {who: loop / times[who] for who in COLOURS if who in times}, starts


def table_rows(results):
    for group, jobs in GROUPS.items():
        measured = {name: results[name] for name in jobs if name in results}
        for name, (loop, speeds, starts) in measured.items():
            ratios = [f"{speeds[who]:.2f}x" if who in speeds else "" for who in COLOURS]
            seconds = [f"{starts[who]:.1f}" if who in starts else "" for who in (OURS, COMPILED)]
            yield [name, f"{loop:,.1f}", *ratios, *seconds]
        if measured:
            columns = [[speeds[who] for _, speeds, _ in measured.values() if who in speeds] for who in COLOURS]
            means = [f"**{statistics.geometric_mean(each):.2f}x**" if each else "" for each in columns]
            yield [f"**{group}**", "", *means, "", ""]


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(GROUPS), width_ratios=[len(jobs) for jobs in GROUPS.values()])
    for axes, (group, jobs) in zip(panels, GROUPS.items(), strict=True):
        names = [name for name in jobs if name in results]
        for shift, (who, colour) in enumerate(COLOURS.items(), -1):
            speeds = [results[name][1].get(who, 0) for name in names]
            bars = axes.bar(
                [place + 0.28 * shift for place in range(len(names))], speeds, 0.28, color=colour, label=who
            )
            if who == OURS:
                axes.bar_label(bars, fmt="%.1fx", padding=2)
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=f"{group} jobs", xticks=range(len(names)), xticklabels=names)
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("speed over a tuned torch loop")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="race only the torch loop")
    parser.add_argument("--chart", help="a .png to draw")
    arguments = parser.parse_args()
    logger.remove()
    warnings.simplefilter("ignore")
    print(machine(), end="\n\n")
    with empty_compile_cache():
        results = {name: measure(name, arguments.rounds, arguments.peers) for name in arguments.jobs}
    head = ["Job", "Torch loop, ms a step", *COLOURS, "Our seconds to start", "Those of torch.compile"]
    print_table(head, list(table_rows(results)))
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main()
