"""PointPillars on KITTI's three classes, with the published settings."""

_view = dict(
    type="kitti",
    root="data/kitti",
    classes=["Car", "Pedestrian", "Cyclist"],
    point_range=[0, -39.68, -3, 69.12, 39.68, 1],
)
model = dict(type="pointpillars")
data = dict(
    train=dict(
        **_view,
        split="train",
        redraw_empty=True,
        augmentations=dict(
            paste=dict(
                counts=dict(Car=15, Pedestrian=15, Cyclist=15),
                min_points=5,
                on_road=True,
                drop_both=True,
            ),
            flip=dict(probability=0.5),
            rotate=dict(degrees=45),
            scale=dict(spread=0.05),
            shuffle=dict(),
        ),
    ),
    val=dict(**_view, split="val"),
    # Published as 4 frames on each of 8 GPUs. On fewer, engine.accumulate keeps the micro-batches at 4.
    batch_size=32,
    workers=2,
)
optimizer = dict(type="adamw", lr=3e-3, betas=[0.9, 0.99], weight_decay=0.01)
schedule = dict(
    type="onecycle", pct_start=0.4, div_factor=10, final_div_factor=1e4, base_momentum=0.85, max_momentum=0.95
)
# OpenPCDet leaves both switches to torch, which allows TF32 in convolutions.
engine = dict(keep_fp32=["encoder"], tf32=True, cudnn_benchmark=False)
train = dict(epochs=80, clip_norm=10)
evaluation = dict(metric=dict(type="kitti_ap"), every_epochs=5)
