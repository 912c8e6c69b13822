"""Layers, the graph that wires them, initialisers and losses."""
