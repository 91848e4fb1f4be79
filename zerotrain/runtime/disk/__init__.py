"""Tensors that lie in a file of `engine.offload_path`, and how their values travel."""
