"""The training step (`step.py`, `stepper.py`), and the engines that compute it (`engine.py`)."""
