"""From a TOML file to a `Trainer`."""
