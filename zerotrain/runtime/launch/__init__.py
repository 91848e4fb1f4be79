"""Starts processes, and brings their results back."""
