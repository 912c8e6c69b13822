"""From files and arrays, through preprocessing, to the batches of each step."""
