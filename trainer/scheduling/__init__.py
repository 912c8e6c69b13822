"""Hooks, and the rules for when and in which order they run."""
