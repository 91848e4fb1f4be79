"""Reads a config's samples as training would, and names those that are bad."""

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from zerotrain.config.schema import Config
from zerotrain.data.batches import map_tensors
from zerotrain.data.loader import Fetcher
from zerotrain.data.stream import Draw
from zerotrain.doctor.finding import Finding
from zerotrain.errors import InputError
from zerotrain.training.job import build_dataset

_MOST_NAMED = 50
_CODE = (".py", ".pyc", ".so", ".nbi", ".nbc", ".lock")
_BAD_FILE = "Replace the file, or take its sample out of the split."


@functools.cache
def _opened() -> list[str]:
    """The files that Python opens from now on. A user's own error seldom says which one was being read."""
    paths: list[str] = []

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            path = str(arguments[0])
            if not path.endswith(_CODE) and "__pycache__" not in path and not path.startswith(("/proc/", "/dev/")):
                paths.append(path)

    sys.addaudithook(note)
    return paths


def check_data(config: Config, limit: int | None) -> Iterator[Finding]:
    """`limit` is the number of samples to read from each split, evenly spread."""
    for split in ("train", "val") if config.data.val is not None else ("train",):
        key = f"data.{split}"
        _opened().clear()
        try:
            dataset = build_dataset(config, split)
        except Exception as error:
            yield Finding(key, "failed", _describe(error), f"Correct {key} or the file, or give --data-root.")
            continue
        total = len(dataset)
        count = min(limit or total, total)
        fetcher, bad = Fetcher(dataset, config.train.seed), []
        for i in tqdm(range(count), desc=key, leave=False, disable=None):
            if finding := _read(fetcher, key, i * total // count):
                bad.append(finding)
        yield from bad[:_MOST_NAMED]
        yield _summary(key, f"read {count:,} of {total:,} samples", bad)


def _summary(key: str, read: str, bad: list[Finding]) -> Finding:
    if not bad:
        return Finding(key, "ok", read)
    named = f"the first {_MOST_NAMED} are named above" if len(bad) > _MOST_NAMED else "named above"
    failed = any(finding.status == "failed" for finding in bad)
    return Finding(key, "failed" if failed else "warning", f"{read}; {len(bad):,} bad, {named}")


def _read(fetcher: Fetcher, key: str, index: int) -> Finding | None:
    _opened().clear()
    try:
        batch = fetcher.fetch([Draw(0, index)]).batch
    except Exception as error:
        return Finding(f"{key}[{index}]", "failed", _describe(error), _BAD_FILE)
    tensors: list[torch.Tensor] = []
    map_tensors(batch, tensors.append)
    if all(tensor.is_sparse or tensor.isfinite().all() for tensor in tensors):
        return None
    files = f", from {', '.join(dict.fromkeys(_opened()))}" if _opened() else ""
    return Finding(f"{key}[{index}]", "warning", f"holds NaN or infinity{files}", f"Unless that is meant: {_BAD_FILE}")


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    return text if not _opened() or _opened()[-1] in text else f"{text} (last file opened: {_opened()[-1]})"
