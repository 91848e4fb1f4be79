# 12.9B parameters, for GPUs.
_base_ = "1b.py"
model = dict(layers=40, width=5120, heads=40)
optimizer = dict(lr=1e-4)
