"""Questions to ask of a network: are its gradients right, and which input gives an output."""
