"""What `make train` runs: PointPillars learns to find the cars in generated scenes, in about a minute on a CPU."""

_view = dict(classes=["Car"], point_range=[4, -7.68, -3, 19.36, 7.68, 1])
model = dict(type="pointpillars", **_view, pillar_size=0.32, points_per_pillar=8)
data = dict(
    train=dict(type="synthetic_kitti", **_view, size=1024, objects=4),
    val=dict(type="synthetic_kitti", **_view, size=32, objects=4, seed=1),
    batch_size=2,
)
optimizer = dict(type="adamw", lr=3e-3, betas=[0.9, 0.99], weight_decay=0.0)
schedule = dict(type="linear", warmup=30)
# The other engines would first spend a minute on building their optimizer's kernel.
engine = dict(backend="torch", keep_fp32=["encoder"])
train = dict(steps=200, clip_norm=10, log_every=20)
evaluation = dict(metric=dict(type="kitti_ap"), pictures=1)
