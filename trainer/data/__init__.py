"""From files and arrays to the batches of each step. `prepare.py` reads, splits and preprocesses, in that order."""
