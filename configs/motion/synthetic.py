"""A small forecaster on generated junctions. It needs no data, and learns in a minute or two on CPU."""

# At full weight, the scores' gradient drowns the paths' in a run this short.
model = dict(type="motion_transformer", width=64, depth=1, classification_weight=0.03)
data = dict(
    train=dict(type="synthetic_motion", scenes=2000),
    val=dict(type="synthetic_motion", scenes=300, seed=1),
    batch_size=8,
)
optimizer = dict(type="adamw", lr=2e-3, eps=1e-9, weight_decay=1e-4, amsgrad="auto")
schedule = dict(type="step", unit="epochs", step_size=1, gamma=0.4)
engine = dict(keep_fp32=["position", "map.polylines", "path_head"])
train = dict(epochs=4, clip_norm=0.1)
evaluation = dict(metric=dict(type="motion_metrics"), every_epochs=2, batch_size=32)
