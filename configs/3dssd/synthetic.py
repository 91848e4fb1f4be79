"""3DSSD on generated scenes: the whole network, with few enough points to learn in minutes on a CPU."""

model = dict(type="3dssd", samples=[256, 64, 32])
data = dict(
    train=dict(type="synthetic_kitti", size=512, num_points=1024),
    val=dict(type="synthetic_kitti", size=16, seed=1, num_points=1024),
    batch_size=2,
)
optimizer = dict(type="adamw", lr=2e-3, weight_decay=0.0)
schedule = dict(type="cosine")
train = dict(steps=200, clip_norm=35)
evaluation = dict(metric=dict(type="kitti_ap"))
