"""Training on a stream."""
