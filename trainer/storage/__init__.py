"""Models, checkpoints and run folders. `docs/runs.md` gives the formats."""
