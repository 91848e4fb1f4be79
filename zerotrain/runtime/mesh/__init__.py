"""The ranks of a job: how they meet, their process groups, and what they exchange."""
