"""The folder of a run: which it is, who holds it, and which files in it are the run's own."""
