"""The GPU tests, and the figures that only a GPU can give, within a time budget."""
