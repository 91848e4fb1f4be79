"""Proof that 3DSSD learns on real scans: it is trained and scored on the same three frames, cropped to the road."""

_frames = dict(
    type="kitti",
    root="data/kitti",
    frames=["000007", "000142", "000217"],
    point_range=[0, -7.68, -3, 51.2, 7.68, 1],
    num_points=4096,
)
model = dict(type="3dssd", samples=[384, 128, 64], score_threshold=0.1)
data = dict(train=_frames, val=_frames, batch_size=3)
optimizer = dict(type="adamw", lr=3e-3, weight_decay=0.0)
schedule = dict(type="cosine")
train = dict(steps=100, clip_norm=35)
evaluation = dict(metric=dict(type="kitti_ap"))
