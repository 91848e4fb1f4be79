"""A DeepSpeed script, moved to zerotrain with one line. Start it as before:

deepspeed examples/deepspeed_script.py --deepspeed_config examples/ds_config.json
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

import zerotrain as deepspeed

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(512, 2)
dataset = TensorDataset(points, (points.prod(1) > 0).long())
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
criterion = nn.CrossEntropyLoss()

engine, _, loader, _ = deepspeed.initialize(args, model, training_data=dataset)
for _ in range(3):
    for x, y in loader:
        engine.backward(criterion(engine(x.to(engine.device)), y.to(engine.device)))
        engine.step()

engine.save_checkpoint("checkpoints")
