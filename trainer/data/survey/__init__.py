"""Works out how a new table should be read, for `trainer init --from` and the estimators."""
