"""A trained network with its preprocessing: saving, loading, predicting and exporting."""
