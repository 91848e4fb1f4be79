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
    tokens = (spread * config.vocab_size).long()
    positions = torch.arange(_PROBE_TOKENS, device=device).repeat(2, 2)
    # Each of two texts comes first in one row and second in the other, and must get the same predictions in both.
    with torch.no_grad():
        logits = predict({"input_ids": torch.stack([tokens, tokens.roll(_PROBE_TOKENS)]), "position_ids": positions})
    logits = logits["logits"][:, -2 * _PROBE_TOKENS :]
    is_half = logits.dtype.itemsize < 4 or model.dtype.itemsize < 4 or torch.is_autocast_enabled(device.type)
    first, second = (logits.float() - logits.float().mean(-1, keepdim=True)).chunk(2, dim=1)
    difference = (second.flip(0) - first).norm()
    between_texts = (first[0] - first[1]).norm()
    if difference > (_ROUNDING_IN_HALF if is_half else _ROUNDING) * between_texts:
        attention = model.config._attn_implementation
        raise _refusal(model, f'with "{attention}" attention, what it predicts for a text depends on the one before')


def _refusal(model: Any, reason: str) -> InputError:
    return InputError(
        f"{type(model).__name__} would let the conversations of a packed sample see each other: {reason}. "
        "Set packing=False in the data set."
    )
