custom_imports = dict(imports=["toy_mm"])
model = dict(type="OldDetector", train_cfg=dict(size_weight=0.25))
data = dict(
    samples_per_gpu=4,
    workers_per_gpu=0,
    shuffle=False,
    train=dict(type="Scans", count=8),
    val=dict(type="Scans", count=3, test_mode=True),
)
evaluation = dict(interval=2, metric="total")
optimizer = dict(type="AdamW", lr=0.02, weight_decay=0.01)
optimizer_config = dict(grad_clip=dict(max_norm=0.5, norm_type=2))
lr_config = dict(policy="step", step=[2], warmup="linear", warmup_iters=3, warmup_ratio=0.25)
runner = dict(type="EpochBasedRunner", max_epochs=3)
log_config = dict(interval=30, hooks=[dict(type="TextLoggerHook")])
workflow = [("train", 1)]
