"""The `trainer` program, also as `python -m trainer`."""

from trainer.cli import main
from trainer.core.garbage_collection import reduced_garbage_collection


def run() -> None:
    with reduced_garbage_collection():
        main(prog_name="trainer")


if __name__ == "__main__":
    run()
