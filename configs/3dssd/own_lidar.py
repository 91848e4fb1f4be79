"""3DSSD on your own scans. Copy this file, and put in your classes and your range."""

_classes = ["Vehicle", "Pedestrian"]
_scans = dict(
    type="lidar_folder", root="data/lidar", classes=_classes, point_range=[-40, -40, -3, 40, 40, 3], num_points=16384
)
model = dict(type="3dssd", num_classes=len(_classes))
data = dict(
    train=dict(**_scans, split="train", augmentations=dict(flip={}, rotate={}, scale={}, shuffle={})),
    val=dict(**_scans, split="val"),
    batch_size=4,
    workers=2,
)
optimizer = dict(type="adamw", lr=2e-3, weight_decay=0.0)
schedule = dict(type="cosine")
train = dict(epochs=80, clip_norm=35)
evaluation = dict(metric=dict(type="kitti_ap"), every_epochs=5)
