"""Training with several workers, on `torch.distributed`."""
