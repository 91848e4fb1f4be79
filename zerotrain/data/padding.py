"""Joins the samples of a data set that has no `collate`. Tokens are padded, as transformers' models take them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

NO_LABEL = -100

_MASKS = {"input_ids": "attention_mask", "decoder_input_ids": "decoder_attention_mask"}
_LABELS = ("labels", "shift_labels")
# Beside one of these, labels are the tokens of a transcript or a caption.
_RECORDINGS = ("input_features", "input_values", "pixel_values")


def collate_with_padding(samples: Sequence[Any], pad_token_id: int = 0) -> Any:
    """Samples without tokens, and tensors of one length, are left to torch's `default_collate`."""
    if not all(isinstance(sample, Mapping) for sample in samples) or not _needs_padding(samples):
        return default_collate(list(samples))
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    batch = {key: _joined(key, columns, pad_token_id) for key in columns}
    # A mask would hide from the model that a row's positions start again, which is what keeps packed texts apart.
    is_packed = any(0 in positions[1:] for positions in columns.get("position_ids", ()))
    for key, mask in _MASKS.items():
        if key in columns and mask not in batch and _are_sequences(columns[key]) and not is_packed:
            batch[mask] = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in columns[key]], True)
    return batch


def restarts(position_ids: torch.Tensor) -> bool:
    """Whether a row of this batch holds several texts."""
    return position_ids.ndim == 2 and bool(position_ids[:, 1:].eq(0).any())


def _needs_padding(samples: Sequence[Mapping[str, Any]]) -> bool:
    if not any(key in samples[0] for key in (*_MASKS, *_RECORDINGS)):
        return False
    for key in (*_MASKS, *_LABELS):
        rows = [sample.get(key) for sample in samples]
        if _are_sequences(rows) and (isinstance(rows[0], list) or _are_ragged(rows)):
            return True
    return False


def _joined(key: str, columns: Mapping[str, list[Any]], pad_token_id: int) -> Any:
    values = columns[key]
    if not _are_sequences(values):
        return default_collate([torch.tensor(value) if _holds_numbers(value) else value for value in values])
    # An empty list would be taken for one of floats.
    rows = [torch.as_tensor(value) if len(value) else torch.zeros(0, dtype=torch.long) for value in values]
    if not _are_ragged(rows):
        return torch.stack(rows)
    if key == "position_ids":
        # The padding is one more text of the row.
        longest = max(map(len, rows))
        return torch.stack([torch.cat([row, torch.arange(longest - len(row), dtype=row.dtype)]) for row in rows])
    if key in _MASKS:
        return pad_sequence(rows, True, pad_token_id)
    if key in _LABELS and not rows[0].is_floating_point():
        return pad_sequence(rows, True, NO_LABEL)
    lengths = list(map(len, rows))
    if any(list(map(len, columns[tokens])) == lengths for tokens in _MASKS if tokens in columns):
        return pad_sequence(rows, True, 0)
    raise ValueError(
        f'"{key}" has the lengths {lengths} in one batch, which are not those of the tokens. Give the data set a '
        "method collate(samples) that pads it."
    )


def _are_sequences(values: Sequence[Any]) -> bool:
    """Each is a flat run of numbers."""
    for value in values:
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.ndim != 1:
                return False
        elif not isinstance(value, list) or (value and not isinstance(value[0], int | float | np.number)):
            return False
    return True


def _holds_numbers(value: Any) -> bool:
    """Lists in lists, as a table gives a spectrogram."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], int | float) or _holds_numbers(value[0])


def _are_ragged(rows: Sequence[Any]) -> bool:
    return len(set(map(len, rows))) > 1
