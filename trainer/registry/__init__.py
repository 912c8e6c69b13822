"""One tree of names for everything in a run, and the patterns that address it."""
