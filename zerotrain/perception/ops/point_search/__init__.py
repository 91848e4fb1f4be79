"""Farthest-point sampling and ball query: compiled by numba on CPU, Triton on CUDA, and plain torch elsewhere."""

from zerotrain.perception.ops.point_search.dispatch import ball_query, farthest_point_sample

__all__ = ["ball_query", "farthest_point_sample"]
