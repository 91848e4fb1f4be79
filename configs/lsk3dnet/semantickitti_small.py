"""The SemanticKITTI recipe at a size for a CPU: 0.25 m voxels, three stages of width 16, the same 9x9x9 kernels."""

_base_ = ["semantickitti.py"]

model = dict(grid=[400, 400, 24], scales=[2, 4, 8], width=16, classifier_width=32)
data = dict(batch_size=2, workers=0)
optimizer = dict(lr=2e-2, betas=[0.9, 0.99], groups=[dict(match=["*.conv?.weight"], lr_scale=0.2)])
