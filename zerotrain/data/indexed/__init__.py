"""Training on a map-style data set."""
