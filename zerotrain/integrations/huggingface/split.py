"""What the data sets of conversations and of preferences share: a split of some files' rows, and their tokenizer."""

import logging
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.repository import load_tokenizer
from zerotrain.integrations.huggingface.rows import row_files
from zerotrain.utils import departures
from zerotrain.utils.phrases import many

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 400


class SplitOfRows:
    """The last `val_fraction` of the rows is "val". A subclass tokenises the `files`, and then calls `choose_rows`."""

    rows: range

    def __init__(
        self, root: str, tokenizer: str | dict[str, Any], max_length: int, split: str, val_fraction: float
    ) -> None:
        if max_length < 2:
            raise InputError(f"max_length must be 2 or more, not {max_length}.")
        if split not in ("train", "val"):
            raise InputError(f'split must be "train" or "val", not "{split}".')
        if not 0 <= val_fraction <= 1:
            raise InputError(f"val_fraction must be from 0 to 1, not {val_fraction}.")
        self.root = root
        self.files = row_files(root)
        self.tokenizer = load_tokenizer(tokenizer)
        self.max_length = max_length
        self.split = split
        self.val_fraction = val_fraction

    def choose_rows(self, count: int) -> None:
        if not count:
            raise InputError(f"{self.root} has no rows.")
        cut = count - round(count * self.val_fraction)
        self.rows = range(cut) if self.split == "train" else range(cut, count)
        if not self.rows:
            raise InputError(
                f"{self.root} has {many(count, 'row')}, and val_fraction={self.val_fraction} leaves none for the split "
                f'"{self.split}". Give it more rows, or change val_fraction.'
            )

    def check_held_out(self, training: Any) -> None:
        if not isinstance(training, SplitOfRows) or training._origin() != self._origin():
            return
        shared = range(max(self.rows.start, training.rows.start), min(self.rows.stop, training.rows.stop))
        if self.rows == training.rows:
            # That is how one checks that a model can learn at all.
            log.warning('The validation set has the very rows of data.train. For held-out ones, set split="val".')
        elif shared:
            departures.current().require(
                "leaky_validation",
                f"The model trains on {len(shared):,} of these {many(len(self.rows), 'row')}.",
                'Set split="val" here, and give both data sets the same val_fraction.',
            )

    def shown(self, tokens: Any) -> str:
        """Their text for `doctor`, quoted, and without its middle if it is long."""
        text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        return repr(text)

    def _origin(self) -> list[Path]:
        return [file.resolve() for file in self.files]
