"""Finds the Python state that a step read, and whether the step had side effects. `trace.py` is the entry."""
