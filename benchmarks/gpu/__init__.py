"""The GPU tests, and the figures that only a GPU can give, within a time budget."""

from benchmarks.gpu.gpt import flops_per_token, shape

__all__ = ["flops_per_token", "shape"]
