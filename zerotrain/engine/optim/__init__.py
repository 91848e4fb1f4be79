"""The update: the optimizer's groups, and the rules that apply any optimizer to sharded weights."""
