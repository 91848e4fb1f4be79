"""PointPillars on generated scenes: the whole network, on a grid small enough to learn in minutes on a CPU."""

_view = dict(classes=["Car", "Pedestrian", "Cyclist"], point_range=[4, -7.68, -3, 19.36, 7.68, 1])
model = dict(type="pointpillars", **_view, points_per_pillar=8)
data = dict(
    train=dict(type="synthetic_kitti", **_view, size=512, objects=5),
    val=dict(type="synthetic_kitti", **_view, size=32, objects=5, seed=1),
    batch_size=2,
)
optimizer = dict(type="adamw", lr=3e-3, betas=[0.9, 0.99], weight_decay=0.01)
schedule = dict(type="onecycle", pct_start=0.2, div_factor=10)
engine = dict(keep_fp32=["encoder"])
train = dict(steps=200, clip_norm=10)
evaluation = dict(metric=dict(type="kitti_ap"))
