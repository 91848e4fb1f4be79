"""Finds out whether a model keeps the texts of a packed row apart, when only `position_ids` show their bounds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.tasks import takes

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# In short texts, a token from another weighs the most.
_PROBE_TOKENS = 4
# As a share of how much the predictions for two different texts differ.
_ROUNDING = 1e-3
_ROUNDING_IN_HALF = 0.05


def relies_on_positions(batch: Mapping[str, Any]) -> bool:
    """Other ways to pack hand the model a mask or the texts' bounds."""
    others = batch.keys() - {"input_ids", "labels", "shift_labels", "position_ids"}
    return isinstance(batch.get("position_ids"), torch.Tensor) and "input_ids" in batch and not others


def check_isolation(model: Any, predict: Callable[[Mapping[str, Any]], Any], device: torch.device) -> None:
    """The model must be in eval mode. transformers has no flag for this, so the model is tried."""
    config = model.config.get_text_config()
    other_layers = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    if not takes(model, "position_ids"):
        raise _refusal(model, "it takes no position_ids")
    # What these carry from one text to the next may be too small to measure, until training makes it grow.
    if other_layers:
        raise _refusal(model, f"it has layers of the type {', '.join(other_layers)}")
    spread = torch.linspace(0.1, 0.6, 2 * _PROBE_TOKENS, device=device)
    texts = (spread * config.vocab_size).long().view(2, _PROBE_TOKENS)
    positions = torch.arange(_PROBE_TOKENS, device=device).repeat(2, 2)
    with torch.no_grad():
        packed = predict({"input_ids": torch.cat([texts, texts.flip(0)], 1), "position_ids": positions})["logits"]
        # A causal model predicts the same for a text whatever follows it, and rows of one length round alike.
        doubled = predict({"input_ids": texts.repeat(1, 2)})["logits"]
    alone, _ = _halves(doubled)
    first, second = _halves(packed)
    difference = torch.maximum((first - alone).norm(), (second.flip(0) - alone).norm())
    is_half = packed.dtype.itemsize < 4 or model.dtype.itemsize < 4 or torch.is_autocast_enabled(device.type)
    if difference > (_ROUNDING_IN_HALF if is_half else _ROUNDING) * (alone[0] - alone[1]).norm():
        attention = model.config._attn_implementation
        raise _refusal(model, f'with "{attention}" attention, it predicts other tokens for a text than it does alone')


def _halves(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The predictions for each row's two texts. A learned prompt may stand before them."""
    logits = logits[:, -2 * _PROBE_TOKENS :].float()
    return (logits - logits.mean(-1, keepdim=True)).chunk(2, dim=1)


def _refusal(model: Any, reason: str) -> InputError:
    return InputError(
        f"{type(model).__name__} does not keep the conversations of a packed sample apart: {reason}. "
        "Set packing=False in the data set."
    )
