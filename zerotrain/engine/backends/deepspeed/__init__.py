"""DeepSpeed, stages 0 to 3. Pinned to one version, as the adapters use some of its private names."""
