"""Makes a model with meta parameters say how its saved weights are stored, for the planner. No weight is read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.errors import InputError, require
from zerotrain.integrations.huggingface.repository import Repository
from zerotrain.memory.frozen import Codes, plan_as_coded
from zerotrain.tensors.widened import HALF_TYPES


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
    """They are the layers that transformers would replace."""
    quantizers = require("transformers.quantizers", "huggingface")
    should_convert = require("transformers.quantizers.quantizers_utils", "huggingface").should_convert_module
    transposed = require("transformers.pytorch_utils", "huggingface").Conv1D
    kept = quantizers.HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    for name, module in model.named_modules():
        if (type(module) is nn.Linear or isinstance(module, transposed)) and should_convert(name, kept):
            plan_as_coded(module, codes)


def narrow(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Give the weights the type of their files, if that is smaller."""
    if dtype in HALF_TYPES:
        for parameter in model.parameters():
            if parameter.dtype == torch.float32:
                parameter.data = parameter.data.to(dtype)
