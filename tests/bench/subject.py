"""A model whose memory is known, and which fails in a chosen way at certain batch sizes."""

import os
import signal

import torch

ALLOCATION_FAILS = 3
KILLED = 5
RAISES = 7


class Ones(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.ones(4)


class Net(torch.nn.Module):
    def __init__(self, scratch_bytes=0):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)
        self.scratch_bytes = scratch_bytes

    def forward(self, batch):
        if len(batch) == ALLOCATION_FAILS:
            torch.empty(2**60, dtype=torch.uint8, device=batch.device)
        if len(batch) == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)
        if len(batch) == RAISES:
            raise ValueError("a planted fault")
        torch.ones(self.scratch_bytes * len(batch), dtype=torch.uint8)
        return self.layer(batch).square().mean()
