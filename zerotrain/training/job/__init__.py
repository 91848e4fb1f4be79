"""A config made real: its step, its schedules and its progress."""
