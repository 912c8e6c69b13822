"""Decides which rows are trained on and which are held out. `splits.py` is the entry point."""
