"""Arithmetic on tensors that models and the trainer share."""
