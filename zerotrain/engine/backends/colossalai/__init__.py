"""ColossalAI: its DDP, LowLevelZero and Gemini. Pinned to one version, as the adapters use some private names."""
