"""Benchmarks of the perception recipes, their operators and their data sets."""
