"""A small forecaster on generated junctions. It needs no data, and learns in a minute or two on CPU."""

_base_ = ["waymo.py"]

# At full weight, the scores' gradient drowns the paths' in a run this short.
model = dict(width=64, depth=1, classification_weight=0.03)
data = dict(
    _delete_=True,
    train=dict(type="synthetic_motion", scenes=2000),
    val=dict(type="synthetic_motion", scenes=300, seed=1),
    batch_size=8,
)
optimizer = dict(lr=2e-3)
schedule = dict(step_size=1, gamma=0.4)
train = dict(epochs=4)
