"""Bare training loops, as a user of each engine writes them: on default settings, and tuned by hand.

They take the model, the samples and the rate from the same config as zerotrain, and share none of its step.
"""
