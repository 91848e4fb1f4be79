"""What the benchmarks share: their flags and tables, fresh ranks, and the bare engines."""
