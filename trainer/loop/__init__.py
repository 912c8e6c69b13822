"""The training loop (start at `loop.py`), and the two engines that make its steps."""
