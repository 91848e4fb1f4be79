"""Shows that E2EC learns real outlines: the narrow model, trained and scored on the same four COCO images."""

_base_ = "synthetic.py"

model = dict(classes=80, dml_start_epoch=20)
data = dict(
    train=dict(
        _delete_=True, type="coco_contours", root="data/coco", size=96, image_ids=[12448, 86408, 173350, 562150]
    ),
    val=dict(_delete_=True, type="coco_contours", root="data/coco", size=96, image_ids=[12448, 86408, 173350, 562150]),
    batch_size=4,
)
train = dict(epochs=200)
evaluation = dict(every_epochs=100)
checkpoint = dict(every_epochs=100)
