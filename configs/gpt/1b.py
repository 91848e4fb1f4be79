# 1.3B parameters, for GPUs.
_base_ = "synthetic.py"
model = dict(layers=24, width=2048, heads=16, context=2048, vocabulary=50304)
data = dict(
    train=dict(length=2048, vocabulary=50304),
    val=dict(length=2048, vocabulary=50304),
    batch_size_per_rank=4,
    workers=2,
)
optimizer = dict(lr=2e-4)
engine = dict(
    zero=3, precision="bf16", half_weights=True, recompute=["blocks.*"], bucket_size="200MiB", build_on_device=True
)
