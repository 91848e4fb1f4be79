"""PointPillars on your own scans. Copy this file, and put in your classes, your range and their anchors."""

_view = dict(classes=["Vehicle", "Pedestrian"], point_range=[-40.96, -40.96, -3, 40.96, 40.96, 3])
_scans = dict(type="lidar_folder", root="data/lidar", **_view)
model = dict(
    type="pointpillars",
    **_view,
    # `zerotrain doctor CONFIG` prints these two values for each class of your labels.
    anchors=dict(
        Vehicle=dict(size=[4.4, 1.8, 1.6], bottom=-1.7, positive_iou=0.6, negative_iou=0.45),
        Pedestrian=dict(size=[0.8, 0.6, 1.7], bottom=-1.7),
    ),
)
data = dict(
    train=dict(**_scans, split="train", augmentations=dict(flip={}, rotate={}, scale={}, shuffle={})),
    val=dict(**_scans, split="val"),
    batch_size=4,
    workers=2,
)
optimizer = dict(type="adamw", lr=3e-3, betas=[0.9, 0.99], weight_decay=0.01)
schedule = dict(type="onecycle", pct_start=0.4, div_factor=10)
engine = dict(keep_fp32=["encoder"])
train = dict(epochs=80, clip_norm=10)
evaluation = dict(metric=dict(type="kitti_ap"), every_epochs=5)
