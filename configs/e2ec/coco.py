"""E2EC on COCO 2017, with the published settings. coco_finetune.py is the second phase."""

# The published run starts from ImageNet: set backbone_weights to a DLA-34 file.
model = dict(type="e2ec", classes=80, dml=True, dml_start_epoch=10, backbone_weights=None)
data = dict(
    train=dict(
        type="coco_contours",
        root="data/coco",
        split="train",
        size=512,
        augmentations=["crop", "flip", "colour", "lighting"],
    ),
    val=dict(type="coco_contours", root="data/coco", split="val", enlarge=True),
    batch_size=24,
    workers=4,
)
optimizer = dict(type="adam", lr=1e-4, weight_decay=5e-4)
schedule = dict(type="multistep", unit="epochs", milestones=[80, 120], gamma=0.5)
engine = dict(
    sync_bn=True,
    tf32=True,  # torch's own default for convolutions
    keep_fp32=["refiners.?.entry"],  # these layers read pixel coordinates
    units=["backbone.base_layer", "backbone.level?", "neck.*s.?", "*_head", "deformation", "refiners.?"],
)
train = dict(epochs=140, clip_value=40.0)
# Pictures of different sizes are predicted one at a time in any case.
evaluation = dict(metric=dict(type="coco_mask_ap"), every_epochs=5, batch_size=1)
checkpoint = dict(every_epochs=1, best=dict(key="AP", mode="max"))
