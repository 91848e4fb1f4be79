"""The writers of the run folder: metrics.jsonl and TensorBoard's events."""

import json
import logging
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from zerotrain import outputs
from zerotrain.errors import InputError
from zerotrain.inputs import untrusted
from zerotrain.protocols import RunStart
from zerotrain.training.run_folder.ledger import METRICS
from zerotrain.training.writers.meters import Record, numbers_of

log = logging.getLogger(__name__)

# How every record begins.
_OPENING = b'{"split": "'


class JsonLines:
    def __init__(self, evaluated_at: int | None) -> None:
        self.evaluated_at = evaluated_at or 0

    def open(self, start: RunStart) -> None:
        """Set aside what an earlier start logged past this one's step, as those steps run again. Other lines stay."""
        path = start.work_dir / METRICS
        self.file = path.open("ab+")
        self.file.seek(0)
        settled = 0
        for line in self.file:
            if self._is_superseded(line, start.step):
                self._set_aside_from(path, settled, start.step)
                break
            settled += len(line)
        self._end_last_line()

    def write(self, records: list[Record]) -> None:
        for record in records:
            finite = {key: _finite_or_none(value) for key, value in record.items()}
            self.file.write(json.dumps(finite).encode() + b"\n")
        self.file.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self, _status: str) -> None:
        self.file.close()

    def _is_superseded(self, line: bytes, step: int) -> bool:
        try:
            record = untrusted.parse_json(line, METRICS)
        except (ValueError, InputError):
            return _is_cut_record(line)
        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
            return False
        if record.get("split") == "val":
            return bool(record["step"] > self.evaluated_at)
        return record.get("split") == "train" and record["step"] > step

    def _set_aside_from(self, path: Path, offset: int, step: int) -> None:
        """All lines from there are on the disk before the file is cut, so a kill loses none."""
        aside = outputs.aside_name(path)
        self.file.seek(offset)
        with outputs.replacing(aside) as partial, partial.open("wb") as copy:
            shutil.copyfileobj(self.file, copy)
            copy.flush()
            os.fsync(copy.fileno())
        self.file.truncate(offset)
        with aside.open("rb") as lines:
            self.file.writelines(line for line in lines if not self._is_superseded(line, step))
        log.info(f"What was logged after step {step} is kept in {aside.name}.")

    def _end_last_line(self) -> None:
        size = self.file.seek(0, os.SEEK_END)
        if size:
            self.file.seek(size - 1)
            if self.file.read(1) != b"\n":
                self.file.write(b"\n")
        self.file.flush()


def _finite_or_none(value: object) -> object:
    """JSON has no NaN."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _is_cut_record(line: bytes) -> bool:
    """As a kill or a full disk leaves the last one. A power cut may leave zeros in its place."""
    written = line.rstrip(b"\0")
    return not line.endswith(b"\n") and _OPENING.startswith(written[: len(_OPENING)])


class TensorBoard:
    def open(self, start: RunStart) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(start.work_dir / "tensorboard"), purge_step=start.step + 1)
        self.writer.add_text("config", _verbatim(json.dumps(start.config, indent=2)), start.step + 1)

    def write(self, records: list[Record]) -> None:
        for record in records:
            for name, value in numbers_of(record).items():
                self.writer.add_scalar(name, value, record["step"])
        self.writer.flush()

    def write_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        for name, path in pictures.items():
            with Image.open(path) as picture:
                self.writer.add_image(f"pictures/{name}", np.asarray(picture.convert("RGB")), step, dataformats="HWC")

    def write_texts(self, step: int, texts: Mapping[str, Sequence[Mapping[str, str]]]) -> None:
        for split, samples in texts.items():
            for number, sample in enumerate(samples):
                lines = "\n\n".join(f"{name}: {text}" for name, text in sample.items())
                self.writer.add_text(f"texts/{split}/{number}", _verbatim(lines), step)

    def close(self, _status: str) -> None:
        self.writer.close()


def _verbatim(text: str) -> str:
    """Indented lines are shown as they are, and not read as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())
