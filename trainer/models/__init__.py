"""A trained network with its preprocessing: saved, loaded and used to predict."""
