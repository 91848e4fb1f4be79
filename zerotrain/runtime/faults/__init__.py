"""Makes the ranks fail together, and ends a job that stalls."""
