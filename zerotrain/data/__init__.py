"""The samples that each step takes, from a data set or a stream."""
