"""Plain torch: DDP, ZeroRedundancyOptimizer and FSDP2."""
