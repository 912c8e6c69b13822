"""The loop (start at `loop.py`), the stages before step 1 (`startup.py`), and checkpoints."""
