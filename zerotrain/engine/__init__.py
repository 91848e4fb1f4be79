"""One contract over DeepSpeed, ColossalAI and torch. An engine is imported only when it is chosen."""
