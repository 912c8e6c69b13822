"""Stands in for users' code with recordings of it, for as long as they are what it would do."""
