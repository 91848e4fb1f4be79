"""Reads DeepSpeed's ds_config.json, and says it in zerotrain's keys. It imports neither DeepSpeed nor torch."""
