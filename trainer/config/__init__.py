"""From a config to a plain `RunSpec`, and from that to the objects of a run."""
