"""What honest torch files hold beside, or among, their weights."""

import argparse
import collections
import datetime
import io
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.weights.saving import net


def _trained():
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 5)).backward()
    optimizer.step()
    return {"optimizer": optimizer.state_dict(), "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])}


def _tagged():
    tensor = torch.ones(2)
    tensor.note = "kept"
    return tensor


Size = collections.namedtuple("Size", "width height")
_CLASSES = tuple(f"class {i}" for i in range(1203))
BESIDE = {
    "nothing": lambda: None,
    "training": _trained,
    "namespace": lambda: argparse.Namespace(lr=0.1, root=Path("data"), size=Size(4, 3), day=datetime.date(2024, 1, 1)),
    "numpy": lambda: [np.float64(0.5), np.zeros((300, 1000)), np.array(["a", None]), np.random.get_state()],
    "builtins": lambda: [b"", b"\xff" * 99, bytearray(), bytearray(10**5), {1}, frozenset("a"), 1j, range(9), 2**999],
    "collections": lambda: [collections.Counter("aab"), collections.defaultdict(list, a=[1]), collections.deque([1])],
    "torch": lambda: [torch.Size([2]), torch.device("cpu"), torch.half, torch.FloatTensor, io.BytesIO(b"a")],
    "shared tuple": lambda: [{"classes": _CLASSES} for _ in range(1000)],
    "expanded": lambda: torch.ones(1).expand(64, 32, 4096, 4096),
    "tied": lambda: [torch.ones(10**5)] * 5000,
    "sparse": lambda: [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    "quantised": lambda: [
        torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        torch.quantize_per_channel(torch.ones(2, 3), torch.ones(2), torch.zeros(2, dtype=torch.long), 0, torch.qint8),
    ],
    "meta": lambda: torch.empty(10**6, 10**6, device="meta"),
    "types": lambda: [torch.ones(2).to(kind) for kind in (torch.bfloat16, torch.cfloat, torch.bool)],
    "attributes": lambda: [_tagged(), nn.Parameter(_tagged()), torch.ones(2).storage()],
    "modules": lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(2, 2), nn.LazyLinear(2)),
}
