"""Reads a table's columns as typed features and targets. `reader.py` is the entry point."""
