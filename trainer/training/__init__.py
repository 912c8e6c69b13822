"""The loop (start at `loop.py`), the stages before step 1 (`session.py`), and checkpoints."""
