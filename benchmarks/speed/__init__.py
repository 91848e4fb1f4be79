"""Benchmarks of step time, start-up and scaling."""
