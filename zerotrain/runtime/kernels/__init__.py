"""Compiles C++ and CUDA code once, and loads it from the cache."""
