"""The processes of a job: starting them, joining them, their output, and how they fail together."""
