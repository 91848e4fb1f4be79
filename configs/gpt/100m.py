# 101M parameters with short samples: the benchmark of memory.
_base_ = "synthetic.py"
model = dict(layers=8, width=1024, heads=16)
data = dict(train=dict(length=16), val=dict(length=16, samples=4), batch_size_per_rank=1)
optimizer = dict(lr=6e-4)
