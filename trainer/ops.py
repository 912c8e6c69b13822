"""Differentiable functions and modules whose forward and backward passes are our C++ kernels."""

from trainer.native.accelerated import accelerate
from trainer.native.ops import dense, softmax_cross_entropy

__all__ = ["accelerate", "dense", "softmax_cross_entropy"]
