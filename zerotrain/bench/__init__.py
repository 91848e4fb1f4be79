"""Measures memory and throughput of a config over a grid of engine settings."""
