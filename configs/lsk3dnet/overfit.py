"""Proof that the recipe learns: it is scored on the few SemanticKITTI scans that it trains on."""

_base_ = ["semantickitti_small.py"]

model = dict(label_weights=None)
data = dict(train=dict(augmentations=[]), val=dict(split="train"), batch_size=1)
optimizer = dict(lr=1e-2)
train = dict(epochs=30)
sparsity = dict(every_steps=20, until=0.6)
evaluation = dict(every_epochs=10)
checkpoint = dict(every_epochs=10)
