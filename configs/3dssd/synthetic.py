"""3DSSD on generated scenes: the whole network, with few enough points to learn in minutes on a CPU."""

from importlib.util import find_spec

_scenes = dict(type="synthetic_kitti", objects=2, point_range=[4, -6, -3, 16, 6, 1], num_points=256)
model = dict(type="3dssd", samples=[128, 32, 12], init="short_run")
data = dict(train=dict(**_scenes, size=4096), val=dict(**_scenes, size=64, seed=1), batch_size=4)
optimizer = dict(type="adamw", lr=1e-3, betas=[0.9, 0.99], weight_decay=0.0)
schedule = dict(type="linear", warmup=20)
train = dict(steps=360, clip_norm=10, log_every=20)
# This is the default job, so it runs without the extra `plot` too.
evaluation = dict(metric=dict(type="kitti_ap"), pictures=1 if find_spec("matplotlib") else 0)
