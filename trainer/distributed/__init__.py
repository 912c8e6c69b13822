"""Several workers on torch.distributed."""
