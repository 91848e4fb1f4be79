"""Reads the checkpoints of DeepSpeed, transformers' Trainer and ColossalAI's Booster, with the optimizer's state."""
