"""Where rank 0 puts the records: metrics.jsonl, TensorBoard, and the terminal."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from zerotrain.runtime import console, guard, ranks
from zerotrain.training.job import Job
from zerotrain.training.meters import Meters, Record
from zerotrain.training.run_folder import METRICS, RunFolder

log = logging.getLogger(__name__)

_SCORES_SHOWN = 8


class Writer(Protocol):
    def write(self, records: list[Record]) -> None: ...

    def close(self) -> None: ...


class Reports:
    """Hands the records to each writer. An error in one is held until the ranks next agree."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder, self.meters = job, folder, Meters()
        self.written_at = time.monotonic()
        self._writers: list[Writer] = []

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        job, step, train = self.job, self.job.progress.step, self.job.config.train
        try:
            if ranks.rank() == 0:
                with self.folder.writing():
                    self._writers.append(JsonLines(self.folder.path / METRICS, step, job.progress.evaluated_at))
                    if train.tensorboard:
                        self._writers.append(TensorBoard(self.folder.path / "tensorboard", step))
                self._writers.append(ProgressDisplay(step, job.total_steps, job.stream.batch_size, train.log_every))
            yield
        finally:
            for writer in self._writers:
                with contextlib.suppress(OSError):
                    writer.close()

    def write(self, *more: Record, sync: bool = False) -> None:
        """The steps since the last call, and then `more`. All ranks call this."""
        records = [*self.meters.collect(), *more]
        for writer in self._writers:
            guard.attempt(f"writing to {type(writer).__name__}", self._write, writer, records, sync)
        self.written_at = time.monotonic()

    def _write(self, writer: Writer, records: list[Record], sync: bool) -> None:
        with self.folder.writing():
            writer.write(records)
            if sync and isinstance(writer, JsonLines):
                writer.sync()


class JsonLines:
    def __init__(self, path: Path, from_step: int, evaluated_at: int | None) -> None:
        """Drop what an earlier start logged past its last checkpoint, as those steps run again."""
        self.file = path.open("ab+")
        self.file.seek(0)
        kept = 0
        for line in self.file:
            try:
                record = json.loads(line) if line.endswith(b"\n") else None
            except ValueError:
                record = None
            if record is None or record["step"] > (from_step if record["split"] == "train" else evaluated_at or 0):
                break
            kept += len(line)
        self.file.truncate(kept)

    def write(self, records: list[Record]) -> None:
        for record in records:
            # JSON has no NaN.
            finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
            self.file.write(json.dumps(finite).encode() + b"\n")
        self.file.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()


class TensorBoard:
    def __init__(self, folder: Path, from_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=from_step + 1)

    def write(self, records: list[Record]) -> None:
        for record in records:
            for key, value in record.items():
                if key not in ("split", "step"):
                    self.writer.add_scalar(f"{record['split']}/{key}", float(value), record["step"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class ProgressDisplay:
    """A bar on a terminal. Plain lines go to the log file, and to standard output when that is not a terminal."""

    def __init__(self, from_step: int, total_steps: int, batch_size: int, every: int) -> None:
        self.from_step, self.total_steps, self.batch_size, self.every = from_step, total_steps, batch_size, every
        self.started = time.monotonic()
        self.window: list[Record] = []
        layout = "{percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left{postfix}]"
        self.bar = tqdm(initial=from_step, total=total_steps, file=sys.stdout, disable=None, bar_format=layout)

    def write(self, records: list[Record]) -> None:
        for record in records:
            if record["split"] == "val":
                log.info(_scores_line(record))
            else:
                self._show_step(record)

    def close(self) -> None:
        self.bar.close()

    def _show_step(self, record: Record) -> None:
        self.window.append(record)
        step = record["step"]
        self.bar.set_postfix_str(self._summary([record]), refresh=False)
        self.bar.update()
        if step % self.every and step not in (self.from_step + 1, self.total_steps):
            return
        left = (time.monotonic() - self.started) / (step - self.from_step) * (self.total_steps - step)
        memory = record.get("peak_gpu_mib", record["peak_host_mib"])
        line = (
            f"step {step}/{self.total_steps}: {self._summary(self.window)}, "
            f"data {_mean(self.window, 'data_seconds'):.2f} s, compute {_mean(self.window, 'compute_seconds'):.2f} s, "
            f"peak {memory:,.0f} MiB, {tqdm.format_interval(left)} left"
        )
        self.window = []
        if self.bar.disable:
            log.info(line)
        else:
            console.log_only(line)

    def _summary(self, records: list[Record]) -> str:
        rate = self.batch_size / _mean(records, "step_seconds")
        return f"loss {_mean(records, 'loss'):.4f}, lr {records[-1]['lr']:.2e}, {rate:.1f} samples/s"


def _scores_line(record: Record) -> str:
    """The most general scores: those with the fewest slashes in their names."""
    keys = sorted((key for key in record if key not in ("split", "step")), key=lambda key: key.count("/"))
    more = f" and {len(keys) - _SCORES_SHOWN} more in metrics.jsonl" if len(keys) > _SCORES_SHOWN else ""
    return f"step {record['step']} val: " + ", ".join(f"{key} {record[key]:.4g}" for key in keys[:_SCORES_SHOWN]) + more


def _mean(records: list[Record], key: str) -> float:
    return sum(record[key] for record in records) / len(records)
