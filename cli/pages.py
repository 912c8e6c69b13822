"""The `trainer watch` and `trainer report` commands. Neither imports torch."""

from contextlib import suppress
from pathlib import Path

import click

from trainer.cli.console import PATH, RUN, log_to_terminal, print_line

_runs_argument = click.argument("runs", nargs=-1, required=True, type=RUN, metavar="RUN...")


@click.command(short_help="Follow and steer runs in a browser.")
@_runs_argument
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any free one]")
def watch(runs: tuple[Path, ...], port: int) -> None:
    """Serve a page with the curves, registry, hooks and model of each RUN, and print its address.

    RUN is a run's folder, a sweep's, or a folder of runs such as runs. If it does not exist yet, the page waits for it.
    Only this computer can open the page.
    """
    from trainer.storage.remote import follow_addresses
    from trainer.web.server import serve

    def announce(address: str) -> None:
        print_line(address)
        print_line("open that address in a browser; Ctrl-C ends the page, and leaves the runs alone", err=True)

    log_to_terminal("ERROR")
    follow_addresses(runs)
    with suppress(KeyboardInterrupt):
        serve(runs, port, announce)


@click.command(short_help="Write that page as one offline file.")
@_runs_argument
@click.option("--out", type=PATH, required=True, metavar="FILE", help="The .html file to write.")
@click.option("--with-data", is_flag=True, help="Include sample pictures, exact residuals and what hooks published.")
def report(runs: tuple[Path, ...], out: Path, with_data: bool) -> None:
    """Write the page that `trainer watch` shows as one file, which needs no server and no network.

    It holds no passwords, keys or absolute paths.
    """
    from trainer.web.report import write_report

    log_to_terminal("WARNING")
    write_report(runs, out, with_data)
    print_line(f"wrote {out}")
