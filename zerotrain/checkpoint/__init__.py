"""One checkpoint format for every engine. docs/guides/checkpoints.md describes it."""
