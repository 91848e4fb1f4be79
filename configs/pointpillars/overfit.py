"""Proof that PointPillars learns on real scans: trained and scored on the same three frames, cropped to the road."""

_view = dict(classes=["Car", "Pedestrian", "Cyclist"], point_range=[0, -7.68, -3, 51.2, 7.68, 1])
_frames = dict(type="kitti", root="data/kitti", frames=["000007", "000142", "000217"], **_view)
model = dict(type="pointpillars", **_view)
data = dict(train=_frames, val=_frames, batch_size=3)
optimizer = dict(type="adamw", lr=3e-3, betas=[0.9, 0.99], weight_decay=0.01)
schedule = dict(type="onecycle", pct_start=0.2, div_factor=10)
engine = dict(keep_fp32=["encoder"])
train = dict(steps=80, clip_norm=10)
evaluation = dict(metric=dict(type="kitti_ap"))
