"""The published epochs 140 to 160, with SGD. Start it with --finetune and the run folder of coco.py."""

_base_ = "coco.py"

# A fine-tuning run counts its epochs from 0.
model = dict(dml_start_epoch=0)
optimizer = dict(type="sgd", momentum=0.9)
schedule = dict(milestones=[10], gamma=0.1)
train = dict(epochs=20)
