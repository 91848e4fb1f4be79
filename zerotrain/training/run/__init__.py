"""A run from its start to its end: the checks before it, the loop, its saves and its resume."""
