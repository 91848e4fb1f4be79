"""Has bitsandbytes make 4-bit codes a stretch at a time. On a CPU it would take 128 bytes for each weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A multiple of every size of block. Each block is coded by itself, so the codes are the same.
_STRETCH = 2**16


class InStretches(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "quantize_4bit.default" or not args[0].is_cpu:
            return func(*args, **(kwargs or {}))
        weight, *settings = args
        coded = [func(stretch, *settings, **(kwargs or {})) for stretch in weight.reshape(-1).split(_STRETCH)]
        codes, scales = zip(*coded, strict=True)
        return torch.cat(codes), torch.cat(scales)
