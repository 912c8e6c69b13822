"""Differentiable functions whose forward and backward passes are our C++ kernels."""

from trainer.native.ops import dense, softmax_cross_entropy

__all__ = ["dense", "softmax_cross_entropy"]
