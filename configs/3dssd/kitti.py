"""3DSSD on KITTI's cars, with the published settings."""

model = dict(type="3dssd")
data = dict(
    train=dict(
        type="kitti",
        root="data/kitti",
        split="train",
        num_points=16384,
        crop_first=True,
        redraw_empty=True,
        augmentations=dict(
            paste=dict(counts=dict(Car=15), min_points=5, top_up=True),
            flip=dict(probability=0.5),
            jitter=dict(std=1.0, degrees=60, tries=100),
            rotate=dict(degrees=45),
            scale=dict(spread=0.1),
            shuffle=dict(),
        ),
    ),
    val=dict(type="kitti", root="data/kitti", split="val", num_points=16384),
    batch_size=16,
    workers=2,
)
optimizer = dict(type="adamw", lr=2e-3, weight_decay=0.0)
# Published as 80 epochs of a set that is repeated twice, with drops at 45 and 60.
schedule = dict(type="multistep", unit="epochs", milestones=[90, 120], gamma=0.1)
# mmdetection3d's pointwise layers are convolutions, for which torch allows TF32.
engine = dict(tf32=True, cudnn_benchmark=False)
train = dict(epochs=160, clip_norm=35)
evaluation = dict(metric=dict(type="kitti_ap"), every_steps=2320)
