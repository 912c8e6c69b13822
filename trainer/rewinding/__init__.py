"""Goes back to any step of a run: to replay it, fork it, explain it or roll it back."""
