custom_imports = dict(imports=["toy_mm"], allow_failed_imports=False)
default_scope = "toy"
randomness = dict(seed=7)
data_preprocessor = dict(type="Standardise", mean=5.0, std=3.0)
model = dict(
    type="Classifier",
    widths=(16, 8),
    class_weights={0: 1.0, 1: 2.0, 2: 0.5},
    train_cfg=dict(penalty=0.1),
    init_cfg=dict(type="Normal", layer="Linear", std=0.3),
)
train_dataloader = dict(batch_size=8, dataset=dict(type="Blobs", count=24), sampler=dict(type="DefaultSampler"))
val_dataloader = dict(
    batch_size=4,
    dataset=dict(type="Blobs", count=10, seed=1),
    sampler=dict(type="DefaultSampler", shuffle=False),
)
val_evaluator = dict(type="Margin")
test_dataloader, test_evaluator = val_dataloader, val_evaluator
train_cfg = dict(by_epoch=True, max_epochs=4, val_interval=2)
val_cfg = dict()
test_cfg = dict()
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=0.02, betas=(0.8, 0.99), weight_decay=0.2),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_lr_mult=2.0, custom_keys={"neck": dict(lr_mult=0.1, decay_mult=3)}),
    clip_grad=dict(max_norm=0.5, norm_type=2),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=5),
    dict(type="MultiStepLR", milestones=[1, 3], gamma=0.5),
    dict(type="CosineAnnealingMomentum", eta_min=0.6, begin=1, convert_to_iter_based=True),
]
auto_scale_lr = dict(enable=True, base_batch_size=16)
