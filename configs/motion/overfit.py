"""The full model learns the training split by heart and is scored on it. For a folder with one scenario."""

_base_ = ["waymo.py"]

model = dict(classification_weight=0.03)  # see synthetic.py
data = dict(
    train=dict(max_agents=8, max_lanes=64),
    val=dict(split="training", max_agents=8, max_lanes=64),
    batch_size=1,
    workers=0,
)
schedule = dict(step_size=60)
train = dict(epochs=300)
evaluation = dict(every_epochs=100)
checkpoint = dict(every_epochs=100)
