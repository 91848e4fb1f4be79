# 403M parameters with short samples: the benchmark of state on disk.
_base_ = "100m.py"
model = dict(layers=32)
