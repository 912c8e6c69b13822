"""Runs users' code once under torch's modes, and keeps the operations that it made as a graph."""
