"""From a file or a dict, with its overrides, to a checked Config."""
