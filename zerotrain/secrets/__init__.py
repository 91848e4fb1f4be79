"""Tells what a secret is, and takes secrets out of text."""
