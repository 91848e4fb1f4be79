# 6.7B parameters, for GPUs.
_base_ = "1b.py"
model = dict(layers=32, width=4096, heads=32)
optimizer = dict(lr=1.2e-4)
