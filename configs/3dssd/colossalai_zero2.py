"""3DSSD under ColossalAI's ZeRO stage 2 and HybridAdam: 2 generated clouds of 2,000 points and 10 boxes per rank."""

# An eighth of the published samples, for an eighth of the published points.
model = dict(type="3dssd", samples=[512, 64, 32])
data = dict(train=dict(type="synthetic_kitti", num_points=2000, objects=10), batch_size_per_rank=2)
optimizer = dict(type="adamw", lr=2e-3, weight_decay=0.0)
engine = dict(backend="colossalai", zero=2, bucket_size="12MiB", overlap=True, offload="none")
train = dict(steps=10, clip_norm=35)
