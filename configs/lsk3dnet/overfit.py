"""Proof that the recipe learns: it is scored on the few SemanticKITTI scans that it trains on."""

_base_ = ["semantickitti_small.py"]

model = dict(grid=[160, 160, 10], scales=[1, 2], classifier_width=64, label_weights=None)
data = dict(train=dict(augmentations=[]), val=dict(split="train"), batch_size=1)
train = dict(epochs=40)
sparsity = dict(every_steps=20, until=0.5)
evaluation = dict(every_epochs=20)
checkpoint = dict(every_epochs=20)
