"""The mmTransformer-style forecaster on Waymo Open Motion's Scenario shards."""

model = dict(type="motion_transformer")
data = dict(
    train=dict(type="waymo_motion", root="data/waymo", split="training"),
    val=dict(type="waymo_motion", root="data/waymo", split="validation"),
    batch_size=32,  # scenes, each with up to 8 agents to predict
    workers=4,
)
optimizer = dict(type="adamw", lr=1e-3, eps=1e-9, weight_decay=1e-4, amsgrad=True)
schedule = dict(type="step", unit="epochs", step_size=100, gamma=0.5)
engine = dict(keep_fp32=["position", "map.polylines", "path_head"])
train = dict(epochs=500, clip_norm=0.1)
evaluation = dict(metric=dict(type="motion_metrics"), every_epochs=1, batch_size=8)
checkpoint = dict(every_epochs=1, best=dict(key="minFDE", mode="min"))
