"""Reads a config's samples as training would, and names those that are bad."""

from collections.abc import Iterator

import torch
from tqdm import tqdm

from zerotrain.config.schema import Config
from zerotrain.data.batches import map_tensors
from zerotrain.data.fetcher import Fetcher
from zerotrain.data.opened import opened_files
from zerotrain.data.stream import Draw
from zerotrain.doctor.finding import Finding
from zerotrain.errors import InputError
from zerotrain.training.job import build_dataset

_MOST_NAMED = 50
_BAD_FILE = "Replace the file, or take its sample out of the split."


def check_data(config: Config, limit: int | None) -> Iterator[Finding]:
    """`limit` is the number of samples to read from each split, evenly spread."""
    for split in ("train", "val") if config.data.val is not None else ("train",):
        key = f"data.{split}"
        try:
            with opened_files() as files:
                dataset = build_dataset(config, split)
        except Exception as error:
            yield Finding(key, "failed", _describe(error, files), f"Correct {key} or the file, or give --data-root.")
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
    try:
        with opened_files() as files:
            batch = fetcher.fetch([Draw(0, index)]).batch
    except Exception as error:
        return Finding(f"{key}[{index}]", "failed", _describe(error, files), _BAD_FILE)
    tensors: list[torch.Tensor] = []
    map_tensors(batch, tensors.append)
    if all(tensor.is_sparse or tensor.isfinite().all() for tensor in tensors):
        return None
    origin = f", from {', '.join(dict.fromkeys(files))}" if files else ""
    return Finding(f"{key}[{index}]", "warning", f"holds NaN or infinity{origin}", f"Unless that is meant: {_BAD_FILE}")


def _describe(error: Exception, files: list[str]) -> str:
    if isinstance(error, InputError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    return text if not files or files[-1] in text else f"{text} (last file opened: {files[-1]})"
