"""A narrow E2EC on generated shapes. It learns in minutes on a CPU, with no download."""

_base_ = "coco.py"

model = dict(
    classes=3,
    widths=[8, 8, 16, 32, 48, 64],
    head_width=32,
    refiner_width=16,
    vertices=32,
    dml_start_epoch=2,  # the last epoch: matching rough contours to key vertices would slow the learning
    clamp_contours=False,  # it would cut a sixteenth off pictures this small
)
data = dict(
    train=dict(_delete_=True, type="synthetic_contours", length=2048, augmentations=["flip"]),
    val=dict(_delete_=True, type="synthetic_contours", length=64, seed=1),
    batch_size=8,
    workers=0,
)
optimizer = dict(lr=4e-3)
schedule = dict(_delete_=True, type="cosine", warmup=30)
train = dict(epochs=3)
evaluation = dict(every_epochs=1, batch_size=8)
checkpoint = dict(every_epochs=1)
