"""Analysis of a network: gradient checks, target maximisation, feature importance and validation diagnostics."""
