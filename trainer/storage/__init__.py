"""Models, checkpoints and run folders. `docs/formats.md` gives the formats."""
