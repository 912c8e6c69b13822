"""Reads a config into a plain `RunSpec`, and builds the objects of a run from it."""
