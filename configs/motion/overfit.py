"""The full model learns the training split by heart and is scored on it. For a folder with one scenario."""

_base_ = ["waymo.py"]

data = dict(
    train=dict(max_agents=8, max_lanes=64),
    val=dict(split="training", max_agents=8, max_lanes=64),
    batch_size=1,
    workers=0,
)
evaluation = dict(every_epochs=100)
checkpoint = dict(every_epochs=100)
