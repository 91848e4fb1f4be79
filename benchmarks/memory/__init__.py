"""Benchmarks of peak memory, and of what saves it."""
