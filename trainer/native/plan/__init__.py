"""From a list of operations to a program: the backward pass, fusion, stages and memory."""
