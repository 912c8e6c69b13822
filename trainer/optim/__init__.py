"""Optimizers with their parameter groups, schedules and clipping."""
