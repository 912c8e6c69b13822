"""The `trainer` program, also as `python -m trainer`."""

import gc

from trainer.cli import main


def run() -> None:
    # torch's imports make a million objects that live to the end. Looking for garbage among them
    # again and again, and once more on leaving, would add a third to a short run.
    gc.set_threshold(200_000)
    try:
        main(prog_name="trainer")
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
