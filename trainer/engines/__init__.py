"""The training step, and the engines that compute it.

Read `step.py` (what a step consists of), `stepper.py` (what the loop calls), `updater.py` (forward, backward and the
optimizers' step) and `engine.py` (what an engine implements), in that order.
"""
