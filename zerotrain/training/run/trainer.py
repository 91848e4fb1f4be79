"""The training loop: steps, and when to log, evaluate, save and stop."""

import dataclasses
import logging
import math
import signal
import time
from collections.abc import Iterator

from zerotrain.data.fetcher import MicroBatch
from zerotrain.data.streaming.source import StreamSource
from zerotrain.errors import TrainingError
from zerotrain.protocols.step_result import StepUndone
from zerotrain.runtime.faults import guard, watchdog
from zerotrain.training.evaluation.evaluator import Evaluator, best_score
from zerotrain.training.hooks import Hooks, PlaceInStream, Run
from zerotrain.training.job.job import Job, Outcome
from zerotrain.training.run import bad_samples, nonfinite, preflight, summary
from zerotrain.training.run.saver import Saver
from zerotrain.training.run_folder.folder import RunFolder
from zerotrain.training.writers.meters import make_record
from zerotrain.training.writers.reports import Reports

log = logging.getLogger(__name__)

_LOG_SECONDS = 0.5


class Trainer:
    def __init__(self, job: Job, evaluator: Evaluator | None, hooks: Hooks, folder: RunFolder) -> None:
        self.job = job
        self.evaluator = evaluator
        self.hooks = hooks
        self.folder = folder
        self.config = job.config
        self.progress = job.progress
        if job.schedule.scheduler:
            hooks.hooks = [*hooks.hooks, job.schedule.scheduler]
        if isinstance(job.source, StreamSource):
            hooks.hooks = [*hooks.hooks, PlaceInStream(job.source, job)]
        self.run = Run(job, folder.path, stop_requested=job.progress.ending)
        self.scores: dict[str, float] = {}
        self.reports = Reports(job, folder)
        self.saver = Saver(job, hooks, self.run, folder, self.reports)
        self._watch = watchdog.current()
        self._first_step = job.progress.step + 1
        self._ending = False
        self._voted_at = 0.0

    def train(self) -> bool:
        """Whether the run reached its end. After a stop signal, or an error in user code, it has saved first."""
        with guard.unwrapping_halts(), self.reports.writing(), self.job.batches() as batches:
            try:
                finished = self._train_until_stopped(batches)
                self.reports.status = "finished" if finished else "stopped"
                return finished
            except guard.Halted as halt:
                self.saver.rescue(halt.error)
                raise

    def _train_until_stopped(self, batches: Iterator[list[MicroBatch]]) -> bool:
        try:
            self._begin()
            self._loop(batches)
            self._finish()
        except guard.Stopped as stop:
            if self.progress.step:
                self.saver.save()
            guard.agree(may_stop=False)
            log.info(f"{signal.Signals(stop.args[0]).name}: stopped at step {self.progress.step}. {self.saver}")
            return False
        return True

    def _begin(self) -> None:
        self.hooks.call("before_train", self.run)
        self._vote()
        # An evaluation before any step sees the model as the last step left it.
        self.job.set_epoch(self._last_epoch())
        preflight.try_all(self.job, self.evaluator, self.hooks, self.folder)
        self._watch.starting = False

    def _loop(self, batches: Iterator[list[MicroBatch]]) -> None:
        checkpoint = self.config.checkpoint
        evaluation = self.config.evaluation
        while self.progress.step < self.job.total_steps and not self._ending:
            save = self._is_due(checkpoint.every_steps, checkpoint.every_epochs)
            evaluate = self._is_due(*evaluation.periods(self.progress.step, self.job.epoch))
            if save or evaluate:
                self._vote()
                if save:
                    self.saver.save()
                if evaluate and not self._ending:
                    self._evaluate()
            if not self._ending:
                self._step(batches)

    def _finish(self) -> None:
        self._vote(may_stop=False)
        self.saver.save()
        self.saver.export()
        if self._evaluate():
            self.saver.export()
        self.hooks.call("after_train", self.run)
        guard.agree(may_stop=False)
        if self.progress.ending:
            # The hook's wish is fulfilled, and a later resume may train on.
            self.run.stop_requested = False
            self.saver.revise()

    def _vote(self, replaced: bool = False, may_stop: bool = True) -> bool:
        """Clocks, signals and errors differ between ranks, so they vote. Return whether any `replaced` a sample."""
        self.saver.poll()
        now = time.monotonic()
        log_now, save_now, self._ending, replaced = guard.agree(
            now - self.reports.written_at >= _LOG_SECONDS,
            now - self.saver.saved_at >= float(self.config.checkpoint.every_seconds or math.inf),
            self.run.stop_requested,
            replaced,
            may_stop=may_stop,
        )
        self._voted_at = time.perf_counter()
        if log_now:
            self.reports.write()
        if save_now and self.progress.step:
            self.saver.save()
        return replaced

    def _step(self, batches: Iterator[list[MicroBatch]]) -> None:
        """The data come before the vote, so that one vote a step covers them and the last step's hooks."""
        job = self.job
        progress = self.progress
        started = time.perf_counter()
        samples = guard.attempt("running data.sampler", job.source.name, progress.position, dispensable=True)
        read = guard.attempt(f"reading {samples}", next, batches, dispensable=True) if samples else None
        # An empty list must stay the source's own, which fills it as the step begins.
        micro_batches = [] if read is None else read
        replaced = self._vote(any(part.replaced for part in micro_batches))
        if self._ending:
            return
        before = dataclasses.replace(progress)
        data_seconds = self._voted_at - started
        bad = bad_samples.count(job, micro_batches) if replaced else 0
        started = time.perf_counter()
        doing = f"computing step {progress.step + 1}"
        self._watch.heartbeat(doing)
        try:
            outcome = job.step(micro_batches, after=lambda _phase: self._watch.heartbeat(doing))
        except StepUndone as refusal:
            vars(progress).update(vars(before))
            raise guard.Halted(refusal) from None
        result = outcome.result
        if not result.applied and (reason := self._reason_to_stop(outcome, micro_batches)):
            # The weights are as the step before left them, so that step is worth keeping.
            vars(progress).update(vars(before), skips_in_a_row=0)
            raise guard.Halted(TrainingError(reason))
        self.hooks.call("after_step", self.run, result)
        shared = {"split": "train", "step": progress.step, "epoch": self._last_epoch(), "loss": result.loss}
        shared |= {"grad_norm": result.grad_norm, "lr": outcome.lr, "skipped": not result.applied}
        shared |= {"fp16_scale": job.engine.loss_scale.value} if job.engine.loss_scale.dynamic else {}
        shared |= {"bad_samples": bad} if self.config.data.on_error == "skip" else {}
        self.reports.meters.add(shared, outcome, data_seconds, time.perf_counter() - started)
        if progress.step == self._first_step:
            # A hook's state often takes its shape only in the first step.
            self.hooks.state_dict()
            guard.attempt("naming the losses", summary.say_what_is_optimised, job.engine, outcome)

    def _reason_to_stop(self, outcome: Outcome, micro_batches: list[MicroBatch]) -> str | None:
        train = self.config.train
        skips = self.progress.skips_in_a_row
        if outcome.result.overflow and skips <= train.max_skips:
            return None
        explanation = nonfinite.explain(self.progress.step, outcome, micro_batches)
        if skips > train.max_skips:
            return f"{explanation}\nThat is {skips} skipped steps in a row, and train.max_skips is {train.max_skips}."
        if train.on_nonfinite == "stop":
            return f'{explanation}\nThe weights are untouched. train.on_nonfinite="skip" passes over such steps.'
        log.warning(f"{explanation}\n  The step is skipped.")
        return None

    def _is_due(self, every_steps: int | None, every_epochs: int | None) -> bool:
        by_epochs = every_epochs is not None and self.job.epoch // every_epochs > self._last_epoch() // every_epochs
        return self.progress.step > 0 and (
            by_epochs or (every_steps is not None and self.progress.step % every_steps == 0)
        )

    def _last_epoch(self) -> int:
        """The one in which the last step began."""
        return self.job.source.epoch_at(max(0, self.progress.position - self.job.batch_size))

    def _evaluate(self) -> bool:
        """Unless this step has been evaluated. Return whether a hook then changed the weights."""
        progress = self.progress
        best = self.config.checkpoint.best
        if self.evaluator is None or progress.evaluated_at == progress.step:
            return False
        self.reports.write()
        self.scores = self.evaluator.run(self.job.engine, pictures=self.reports.pictures())
        score = guard.attempt("marking the best", best_score, self.scores, best) if best else None
        self._tell_schedule()
        guard.agree(may_stop=False)
        progress.evaluated_at = progress.step
        if best and score is not None and not math.isnan(score):
            sign = 1 if best.mode == "max" else -1
            if progress.best_value is None or sign * score > sign * progress.best_value:
                progress.best_step = progress.step
                progress.best_value = score
        self.reports.write(make_record({"split": "val", "step": progress.step}, self.scores, "metric_"))
        self.reports.write_pictures()
        before = self._fingerprint()
        self.hooks.call("after_evaluation", self.run, self.scores)
        changed, self._ending = guard.agree(self._fingerprint() != before, self.run.stop_requested, may_stop=False)
        if self.saver.step == progress.step:
            self.saver.revise(changed)
        elif progress.best_step == progress.step:
            self.saver.save()
        return changed

    def _tell_schedule(self) -> None:
        """A run's last evaluation counts only if it was due, so that a run made longer goes on as a long one would."""
        scheduler = self.job.schedule.scheduler
        evaluation = self.config.evaluation
        if scheduler and scheduler.key and self._is_due(*evaluation.periods(self.progress.step, self.job.epoch)):
            guard.attempt("stepping the schedule", scheduler.follow, self.scores)

    def _fingerprint(self) -> bytes:
        """It is of use only if this step is saved already, and a hook could make that checkpoint untrue."""
        at_risk = self.saver.step == self.progress.step and self.hooks.listen_to("after_evaluation")
        return self.job.engine.state.fingerprint() if at_risk else b""
