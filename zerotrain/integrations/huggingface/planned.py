"""Makes a model with meta parameters say how its saved weights are stored, for the planner. No weight is read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.errors import InputError, require
from zerotrain.integrations.huggingface.repository import Repository
from zerotrain.memory.frozen import Codes

_HALF = (torch.bfloat16, torch.float16)


def codes_of(repository: Repository, settings: Mapping[str, Any] | None) -> Codes | None:
    """`settings` are those of a `quantization_config`. Weights in float8 are widened as they load."""
    if not settings or settings.get("quant_method") == "fp8":
        return None
    if settings.get("load_in_4bit"):
        return Codes(4, is_double=bool(settings.get("bnb_4bit_use_double_quant")))
    if settings.get("load_in_8bit"):
        return Codes(8)
    raise InputError(
        f"{repository.name} is quantised with {settings.get('quant_method')}, by the quantization_config in its "
        "config.json, and only bitsandbytes trains. Name a model that is not quantised."
    )


def mark_coded_layers(model: Any, codes: Codes, skipped: list[str] | None) -> None:
    """They are the layers that transformers would replace, and like those they are frozen."""
    quantizers = require("transformers.quantizers", "huggingface")
    should_convert = require("transformers.quantizers.quantizers_utils", "huggingface").should_convert_module
    transposed = require("transformers.pytorch_utils", "huggingface").Conv1D
    kept = quantizers.HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    for name, module in model.named_modules():
        if (type(module) is nn.Linear or isinstance(module, transposed)) and should_convert(name, kept):
            module.requires_grad_(False)
            vars(module)["planned_codes"] = codes


def narrow(model: nn.Module, dtype: torch.dtype | None) -> None:
    """The loader leaves only matrices in their files."""
    if dtype in _HALF:
        for parameter in model.parameters():
            if parameter.dtype == torch.float32 and parameter.ndim > 1:
                parameter.data = parameter.data.to(dtype)
