"""Shows that an engine trains a model as plain torch does."""
