"""The loop (start at `loop.py`), what comes before step 1, and checkpoints."""
