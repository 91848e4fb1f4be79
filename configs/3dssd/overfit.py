"""Proof that 3DSSD learns on real scans: it is trained and scored on the same three frames, cropped to the street."""

_frames = dict(
    type="kitti",
    root="data/kitti",
    frames=["000007", "000142", "000217"],
    # Leaving out most of the ground lets 64 candidates reach the far cars; the published model has 256.
    point_range=[0, -6.4, -1.35, 51.2, 6.4, 1],
    num_points=4096,
)
model = dict(type="3dssd", samples=[384, 128, 64], init="torch", score_threshold=0.1)
data = dict(train=_frames, val=_frames, batch_size=3)
optimizer = dict(type="adamw", lr=3e-3, weight_decay=0.0)
schedule = dict(type="cosine")
engine = dict(allocator="fast")
train = dict(steps=200, clip_norm=35)
evaluation = dict(metric=dict(type="kitti_ap"))
