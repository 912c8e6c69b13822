"""Errors, names, randomness, argument checks and the construction of objects from config tables."""
