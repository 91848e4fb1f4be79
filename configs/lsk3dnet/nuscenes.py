"""LSK3DNet on nuScenes-lidarseg with its published settings: 239,604,395 parameters."""

model = dict(
    type="lsk3dnet",
    num_labels=17,
    point_range=[-50, -50, -4, 50, 50, 3],
    grid=[1000, 1000, 70],
    scales=[2, 4, 8, 16, 16],
    width=128,
)
data = dict(
    train=dict(
        type="nuscenes_lidarseg",
        root="data/nuscenes",
        split="train",
        point_range=[-50, -50, -4, 50, 50, 3],
        augmentations=["dropout", "rotate", "flip", "scale", "shift"],
    ),
    val=dict(type="nuscenes_lidarseg", root="data/nuscenes", split="val", point_range=[-50, -50, -4, 50, 50, 3]),
    batch_size=8,
    workers=4,
)
# The authors' config says 0.02, but their code never passes it on, so torch's default is what they trained with.
optimizer = dict(type="adamw", lr=5e-4, weight_decay=0.01)
schedule = dict(
    type="onecycle",
    pct_start=0.05,
    div_factor=10.0,
    final_div_factor=1000.0,
    cycle_momentum=True,
    base_momentum=0.85,
    max_momentum=0.95,
)
# The authors' sparse convolutions, from spconv 2.1, have no TF32.
engine = dict(sync_bn=True, keep_fp32=["embed"], tf32=False, cudnn_benchmark=True)
train = dict(epochs=60, clip_norm=0.25)
sparsity = dict(
    match=["stages.*.conv?.weight"],
    density=0.7,
    distribution="erk",
    group_splits=[[0, 3, 6, 9], [0, 3, 6, 9], [0, 3, 6, 9]],
    every_steps=4000,
    prune_rate=0.3,
    final_prune_rate=0.005,
    until=1.0,
)
evaluation = dict(metric=dict(type="segmentation_iou", classes="nuscenes"), every_epochs=1, batch_size=1)
checkpoint = dict(every_epochs=1, best=dict(key="mIoU", mode="max"))
