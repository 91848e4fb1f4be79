_base_ = "by_epoch.py"
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type="TrustRatio", lr=0.1),
    paramwise_cfg=dict(bias_lr_mult=2.0, custom_keys={"neck": dict(lr_mult=0.1)}),
)
