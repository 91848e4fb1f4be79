"""A run's saves: those that are due, the one before an error, and the weights at the end."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from zerotrain.checkpoint import store
from zerotrain.checkpoint.background import BackgroundWriter
from zerotrain.checkpoint.export import export_run
from zerotrain.checkpoint.geometry import Geometry
from zerotrain.checkpoint.manifest import read_manifest
from zerotrain.checkpoint.save import Contents, save_checkpoint
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.config.read.resolving import to_json
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime.faults import guard, watchdog
from zerotrain.runtime.launch import launching
from zerotrain.runtime.mesh import ranks
from zerotrain.training.hooks import Run
from zerotrain.training.job.job import Job
from zerotrain.training.run.states import States
from zerotrain.training.run_folder.folder import RunFolder, describe_move, shown
from zerotrain.training.writers.reports import Reports


class _BackgroundSave(NamedTuple):
    """A background save that has not been waited for, and the step that was saved before it."""

    path: Path
    step_before: int | None


class Saver:
    """All ranks call the same methods. As text, it says which checkpoint stands."""

    def __init__(
        self, job: Job, states: States, run: Run, folder: RunFolder, reports: Reports, geometry: Geometry
    ) -> None:
        self.job = job
        self.states = states
        self.run = run
        self.folder = folder
        self.reports = reports
        self.geometry = geometry
        # The newest step that is saved in this run's folder, or on its way there. It is the same on all ranks.
        self.step: int | None = None
        self.saved_at = time.monotonic()
        # The newest checkpoint that is known to be whole. It may lie in another run's folder.
        self._latest: Path | None = None
        self._pending: _BackgroundSave | None = None
        self._background: BackgroundWriter | None = None
        self._has_copied = False
        if job.config.checkpoint.background:
            self._background = BackgroundWriter(
                job.config.engine.timeout, job.engine.state.placement.storage.state_file
            )
            folder.writers.callback(self._background.close)

    def __str__(self) -> str:
        latest = self._latest
        pending = self._pending
        under_way = None
        if pending and pending.path != latest:
            under_way = f"The save of {shown(pending.path)} was under way"
        if latest is None:
            if under_way:
                return f"{under_way}. --resume takes it if it was completed, and otherwise starts anew."
            return "No checkpoint stands, so the run must start anew."
        path = shown(latest)
        flag = "--resume" if latest.is_relative_to(self.folder.path) else f"--resume {path}"
        text = f"The checkpoint {path} stands. Go on with {flag}."
        if under_way:
            text += f" {under_way}, and takes its place if it was completed."
        return text

    def start_from(self, checkpoint: Path | None) -> None:
        own = store.checkpoint_path(self.folder.path, self.job.progress.step)
        if checkpoint and own.exists() and own.samefile(checkpoint):
            self.step = self.job.progress.step
        self._set_latest(checkpoint)

    def poll(self) -> None:
        """Call it between steps. If a background save has failed, the run stops when the ranks next agree."""
        if not self._background:
            return
        if not self._has_copied and self.job.engine.updates and not self._pending:
            # The optimizer's state exists by now. If its copy does not fit, that shows here and not hours later.
            self._background.copy(self.job.engine.snapshot())
            self._has_copied = True
        error = self._background.error
        if error:
            if not isinstance(error, InputError | TrainingError):
                raise error
            guard.hold(error)

    def finish_writing(self) -> None:
        """A rank may call this alone. It leaves any error to the next `wait` or `rescue`."""
        if self._background:
            self._background.join()

    def wait(self) -> None:
        """Until no background save is under way."""
        if self._pending:
            # Only rank 0 learns that old checkpoints could not be removed, so the ranks must agree.
            error = self._collect()
            if error:
                guard.hold(error)
            guard.agree(may_stop=False)

    def save(self) -> None:
        """With checkpoint.background the write may outlast this call, unless the run is about to end."""
        self.wait()
        if self.step != self.job.progress.step:
            self._save(weights=True, may_outlast=True)

    def revise(self, weights: bool = False) -> None:
        """Bring this step's checkpoint up to date: its progress, its states and, if asked, the engine's."""
        self.wait()
        self._save(weights, may_outlast=False)

    def rescue(self, error: Exception) -> None:
        """Save what can be saved before `error` ends the run, and remove nothing."""
        # The save below makes up for a background save that has failed, or says why it cannot.
        self._collect()
        before = self.folder.path
        found = self.folder.follow()
        notes = []
        if found != before:
            notes.append(describe_move(before, found))
        if self._latest and self._latest.is_relative_to(before):
            self._set_latest(found / self._latest.relative_to(before) if found else None)
        if found and self.job.engine.updates and self.step != self.job.progress.step:
            try:
                self._write(self._contents(), weights=True)
            except (InputError, TrainingError) as failure:
                notes.append(str(failure))
        for note in notes:
            if note not in str(error):
                error.add_note(note)

    def export(self) -> None:
        self.wait()
        if ranks.rank() == 0:
            guard.attempt("exporting the weights", self._export, patient=True)
        else:
            watchdog.current().heartbeat("exporting the weights", patient=True)
        guard.agree(may_stop=False)

    def _set_latest(self, checkpoint: Path | None) -> None:
        """The launcher is told too, so that it can name the checkpoint if the ranks are killed."""
        self._latest = checkpoint
        if ranks.rank() == 0:
            launching.leave_note(str(self))

    def _export(self) -> None:
        step = self.job.progress.step
        checkpoint = store.checkpoint_path(self.folder.path, step)
        has_average = CheckpointSource(checkpoint, read_manifest(checkpoint)).has_average()
        with self.folder.writing(), self.folder.files.exporting(step, has_average):
            export_run(self.folder.path, step)

    def _save(self, weights: bool, may_outlast: bool) -> None:
        contents = self._contents()
        progress = self.job.progress
        (stopping,) = guard.agree(bool(watchdog.current().stop_signal), may_stop=False)
        retain = functools.partial(self._retain, progress.best_step, progress.skips_in_a_row)
        goes_on = not (stopping or progress.ending) and progress.step < self.job.total_steps
        if self._background and may_outlast and goes_on:
            self._write_in_background(self._background, contents, retain)
            return
        try:
            self._write(contents, weights)
        except (InputError, TrainingError) as error:
            raise guard.Halted(error) from None
        if ranks.rank() == 0:
            guard.attempt("removing old checkpoints", retain, patient=True)

    def _retain(self, best_step: int | None, skips_in_a_row: int) -> None:
        # While every step is skipped, the newest checkpoints may be what is wrong.
        if skips_in_a_row < 2:
            with self.folder.writing():
                store.retain(self.folder.path, self.job.progress.id, self.job.config.checkpoint.keep, best_step)

    def _contents(self) -> Contents:
        self.reports.write(sync=True)
        self.job.progress.ending = any(ranks.all_gather_object(self.run.stop_requested))
        progress = dataclasses.asdict(self.job.progress)
        values, tensors = self.states.to_store()
        return Contents(progress, to_json(self.job.config), values, tensors, self.geometry)

    def _write(self, contents: Contents, weights: bool) -> None:
        path = self._begin()
        with self.job.engine.buffers_set_aside():
            save_checkpoint(path, self.job.engine.snapshot(), contents, weights)
        self.step = self.job.progress.step
        self.saved_at = time.monotonic()
        self._set_latest(path)

    def _write_in_background(
        self, background: BackgroundWriter, contents: Contents, retain: Callable[[], None]
    ) -> None:
        path = self._begin()

        def committed() -> None:
            self._set_latest(path)
            if ranks.rank() == 0:
                retain()

        self._pending = _BackgroundSave(path, self.step)
        self._set_latest(self._latest)
        with self.job.engine.buffers_set_aside():
            background.start(path, self.job.engine.snapshot(), contents, committed)
        self.step = self.job.progress.step
        self.saved_at = time.monotonic()

    def _begin(self) -> Path:
        step = self.job.progress.step
        watchdog.current().heartbeat(f"saving step {step}", patient=True)
        if ranks.rank() == 0 and step != self.step:
            # If this fails, so does the save, on all ranks together.
            with contextlib.suppress(OSError):
                store.make_way(self.folder.path, step)
        return store.checkpoint_path(self.folder.path, step)

    def _collect(self) -> Exception | None:
        """Wait for the background save, and return its error if it is one that the ranks can stop on together."""
        if not (self._background and self._pending):
            return None
        watchdog.current().heartbeat(f"saving step {self.step}", patient=True)
        failure = None
        try:
            self._background.wait()
        except (InputError, TrainingError) as error:
            failure = error
        if self._latest != self._pending.path:
            self.step = self._pending.step_before
        self._pending = None
        self._set_latest(self._latest)
        return failure
