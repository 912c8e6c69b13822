"""The `trainer` program, also as `python -m trainer`."""

from trainer.cli import main
from trainer.core.garbage import seldom_collecting


def run() -> None:
    with seldom_collecting():
        main(prog_name="trainer")


if __name__ == "__main__":
    run()
