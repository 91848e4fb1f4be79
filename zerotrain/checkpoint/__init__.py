"""One checkpoint format for every engine. docs/checkpoints.md describes it."""
