"""Benchmarks of saving and loading."""
