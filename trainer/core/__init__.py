"""Errors, names, randomness, argument checks, and making objects from tables. Every part uses these."""
