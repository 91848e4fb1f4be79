model: {type: "separate_loss:Detector", width: 32}
criterion: {type: "separate_loss:model_func"}
data:
  train: {type: "separate_loss:Blobs"}
  batch_size: 32
optimizer: {lr: 1e-2}
train: {steps: 500, log_every: 50}
hooks:
  - {type: "separate_loss:StopWhenLow", limit: 0.02, patience: 5}
