"""The data sets of a run, and the batchers that hand out each step's batches."""
