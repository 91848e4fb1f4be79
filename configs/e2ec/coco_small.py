"""The whole E2EC network on small images and batches, to try COCO files on a CPU. It is too short to learn."""

_base_ = "coco.py"

model = dict(max_detections=5)
data = dict(train=dict(size=128), val=dict(size=128), batch_size=4, workers=0)
train = dict(epochs=None, steps=20)
evaluation = dict(every_epochs=None)
checkpoint = dict(every_epochs=None)
