"""Opens a table of any format as Polars columns. `opening.py` is the entry point."""
