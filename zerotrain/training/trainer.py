"""The training loop: steps, and when to log, evaluate, save and stop."""

import contextlib
import dataclasses
import errno
import logging
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from zerotrain.checkpoint import store
from zerotrain.checkpoint.export import export_weights
from zerotrain.checkpoint.manifest import read_manifest
from zerotrain.checkpoint.save import save_checkpoint
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.config.checking import suggestion
from zerotrain.config.resolving import to_json
from zerotrain.data.loader import MicroBatch
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import ranks
from zerotrain.training import nonfinite
from zerotrain.training.evaluation import Evaluator
from zerotrain.training.hooks import Hooks, Run
from zerotrain.training.job import Job, Outcome
from zerotrain.training.meters import Meters, Record
from zerotrain.training.run_folder import METRICS, WEIGHTS
from zerotrain.training.signals import StopRequest, stop_requests
from zerotrain.training.writers import JsonLines, ProgressDisplay, TensorBoard, Writer

log = logging.getLogger(__name__)

_LOG_SECONDS = 0.5


class Trainer:
    def __init__(self, job: Job, evaluator: Evaluator | None, hooks: Hooks, folder: Path) -> None:
        self.job, self.evaluator, self.hooks, self.folder = job, evaluator, hooks, folder
        self.config, self.progress = job.config, job.progress
        self.run = Run(job, folder)
        self.scores: dict[str, float] = {}
        self._meters = Meters()
        self._writers: list[Writer] = []
        self._saved_step = self.progress.step if self.progress.step in store.saved_steps(folder) else None
        self._logged_at = self._saved_at = time.monotonic()

    def train(self) -> bool:
        """Whether the run reached its end. After a stop signal it has saved, and can be resumed."""
        with self._writing(), stop_requests() as request, self.job.batches() as batches:
            self.hooks.call("before_train", self.run)
            if self.progress.step:
                # A stop signal does not wait for an evaluation, so one may be owed.
                self._evaluate_if(self._evaluation_is_due())
            while self.progress.step < self.job.total_steps and not self.run.stop_requested:
                self._step(batches)
                if not self._after_step(request):
                    return False
            self._evaluate_if(True)
            self._save()
        self._export()
        self.hooks.call("after_train", self.run)
        return True

    def _step(self, batches: Iterator[list[MicroBatch]]) -> None:
        before, started = dataclasses.replace(self.progress), time.perf_counter()
        micro_batches = next(batches)
        loaded, epoch = time.perf_counter(), self.job.epoch
        outcome = self.job.step(micro_batches)
        result = outcome.result
        if not result.applied and (reason := self._reason_to_stop(outcome, micro_batches)):
            # The weights are as the step before left them, so that step is worth keeping.
            vars(self.progress).update(vars(before), skips_in_a_row=0)
            if self.job.engine.updates:
                self._save()
            raise TrainingError(reason)
        self.hooks.call("after_step", self.run, result)
        shared = {"split": "train", "step": self.progress.step, "epoch": epoch, "loss": result.loss}
        shared |= {"grad_norm": result.grad_norm, "lr": outcome.lr, "skipped": not result.applied}
        if self.job.engine.loss_scale.dynamic:
            shared["fp16_scale"] = self.job.engine.loss_scale.value
        self._meters.add(shared, outcome, loaded - started, time.perf_counter() - loaded)

    def _reason_to_stop(self, outcome: Outcome, micro_batches: list[MicroBatch]) -> str | None:
        train, skips = self.config.train, self.progress.skips_in_a_row
        if outcome.result.overflow and skips <= train.max_skips:
            return None
        explanation = nonfinite.explain(self.progress.step, outcome, micro_batches)
        if skips > train.max_skips:
            return f"{explanation}\nThat is {skips} skipped steps in a row, and train.max_skips is {train.max_skips}."
        if train.on_nonfinite == "stop":
            return f'{explanation}\nThe weights are untouched. train.on_nonfinite="skip" passes over such steps.'
        log.warning(f"{explanation}\n  The step is skipped.")
        return None

    def _after_step(self, request: StopRequest) -> bool:
        """Do what is due, and return whether to go on."""
        checkpoint, now = self.config.checkpoint, time.monotonic()
        # Clocks and signals differ between ranks, so they vote.
        votes = [
            request.number,
            now - self._logged_at >= _LOG_SECONDS,
            now - self._saved_at >= (checkpoint.every_seconds or math.inf),
            self.run.stop_requested,
        ]
        stop_signal, log_now, save_now, finish = ranks.largest(*map(int, votes))
        self.run.stop_requested = bool(finish)
        if finish or self.progress.step == self.job.total_steps:
            return True
        if stop_signal:
            self._save()
            log.info(f"{signal.Signals(stop_signal).name}: saved step {self.progress.step}. Go on with --resume.")
            return False
        if log_now:
            self._log()
        improved = self._evaluate_if(self._evaluation_is_due())
        if improved or save_now or self._is_due(checkpoint.every_steps, checkpoint.every_epochs):
            self._save()
        return True

    def _is_due(self, every_steps: int | None, every_epochs: int | None) -> bool:
        stream, position = self.job.stream, self.progress.position
        period = (every_epochs or 0) * stream.length
        by_epochs = bool(period) and position // period > (position - stream.batch_size) // period
        return by_epochs or (every_steps is not None and self.progress.step % every_steps == 0)

    def _evaluation_is_due(self) -> bool:
        return self._is_due(self.config.evaluation.every_steps, self.config.evaluation.every_epochs)

    def _evaluate_if(self, due: bool) -> bool:
        """Return whether there is a new best."""
        progress, best = self.progress, self.config.checkpoint.best
        if not due or self.evaluator is None or progress.evaluated_at == progress.step:
            return False
        self._log()
        self.scores, progress.evaluated_at = self.evaluator.run(self.job.engine), progress.step
        self._write([{"split": "val", "step": progress.step, **self.scores}])
        self.hooks.call("after_evaluation", self.run, self.scores)
        self.run.stop_requested = any(ranks.gather(self.run.stop_requested))
        if best is None:
            return False
        if best.key not in self.scores:
            self._save()
            raise InputError(
                f'checkpoint.best.key: no score is called "{best.key}". {suggestion(best.key, self.scores)}'
            )
        value, sign = self.scores[best.key], 1 if best.mode == "max" else -1
        if math.isnan(value) or (progress.best_value is not None and sign * value <= sign * progress.best_value):
            return False
        progress.best_step, progress.best_value = progress.step, value
        return True

    def _save(self) -> None:
        if self._saved_step == self.progress.step:
            return
        self._log()
        for writer in self._writers:
            if isinstance(writer, JsonLines):
                writer.sync()
        path = store.checkpoint_path(self.folder, self.progress.step)
        progress = dataclasses.asdict(self.progress)
        save_checkpoint(path, self.job.engine, progress, self.hooks.state_dict(), to_json(self.config))
        if ranks.rank() == 0:
            store.retain(self.folder, self.config.checkpoint.keep, self.progress.best_step)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def _export(self) -> None:
        if ranks.rank() == 0:
            path = store.checkpoint_path(self.folder, self.progress.step)
            export_weights(CheckpointSource(path, read_manifest(path)), self.folder / WEIGHTS)
        ranks.barrier()

    def _log(self) -> None:
        self._write(self._meters.collect())
        self._logged_at = time.monotonic()

    def _write(self, records: list[Record]) -> None:
        for writer in self._writers:
            writer.write(records)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        step, train = self.progress.step, self.config.train
        if ranks.rank() == 0:
            self._writers.append(JsonLines(self.folder / METRICS, step, self.progress.evaluated_at))
            if train.tensorboard:
                self._writers.append(TensorBoard(self.folder / "tensorboard", step))
            self._writers.append(
                ProgressDisplay(step, self.job.total_steps, self.job.stream.batch_size, train.log_every)
            )
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(f"No space is left for {self.folder}. Make room, and go on with --resume.") from None
        finally:
            for writer in self._writers:
                with contextlib.suppress(OSError):
                    writer.close()
