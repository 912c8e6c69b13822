"""The preprocessors, and the `Pipeline` that fits and applies them."""
