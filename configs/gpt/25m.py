# 25M parameters with short samples: the benchmark of step time.
_base_ = "synthetic.py"
model = dict(layers=8, width=512, heads=8)
data = dict(batch_size_per_rank=2)
optimizer = dict(lr=6e-4)
