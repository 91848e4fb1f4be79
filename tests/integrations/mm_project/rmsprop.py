_base_ = "by_epoch.py"
optim_wrapper = dict(optimizer=dict(_delete_=True, type="RMSprop", lr=0.004, eps=1e-3, momentum=0.9, weight_decay=0.1))
