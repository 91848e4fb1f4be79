"""The sample stream, the loader that follows it, and moving batches."""
