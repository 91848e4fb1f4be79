"""Weighs the losses of the ranks and micro-batches, so that their sum is the loss of the joined batch."""
