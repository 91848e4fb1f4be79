_base_ = "by_epoch.py"
model = dict(batch_norm=True)
train_dataloader = dict(batch_size=4, sampler=dict(type="InfiniteSampler", shuffle=False))
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=16, val_interval=8)
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type="SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    clip_grad=dict(type="value", clip_value=0.2),
    accumulative_counts=2,
)
param_scheduler = dict(_delete_=True, type="PolyLR", eta_min=0.001, power=0.9, by_epoch=False)
default_hooks = dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=8))
