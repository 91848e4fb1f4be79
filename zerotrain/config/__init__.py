"""Reading a config, checking it, and turning its `type` entries into objects. Nothing here imports torch."""
