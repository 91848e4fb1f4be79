"""A run's saves: those that are due, the one before an error, and the weights at the end."""

import dataclasses
import time
from pathlib import Path

from zerotrain.checkpoint import store
from zerotrain.checkpoint.export import export_weights
from zerotrain.checkpoint.manifest import read_manifest
from zerotrain.checkpoint.save import Contents, save_checkpoint
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.config.resolving import to_json
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import guard, launching, ranks, watchdog
from zerotrain.training.hooks import Hooks, Run
from zerotrain.training.job import Job
from zerotrain.training.run_folder import WEIGHTS, RunFolder, fate, shown
from zerotrain.training.writers import Reports


class Saver:
    """All ranks call the same methods. As text, it says which checkpoint stands."""

    def __init__(self, job: Job, hooks: Hooks, run: Run, folder: RunFolder, reports: Reports) -> None:
        self.job, self.hooks, self.run, self.folder, self.reports = job, hooks, run, folder, reports
        # The newest step that is saved in this run's folder.
        self.step = job.progress.step if job.progress.step in store.saved_steps(folder.path) else None
        self.saved_at = time.monotonic()
        self._standing: Path | None = None

    def __str__(self) -> str:
        if self._standing is None:
            return "No checkpoint stands, so the run must start anew."
        path = shown(self._standing)
        flag = "--resume" if self._standing.is_relative_to(self.folder.path) else f"--resume {path}"
        return f"The checkpoint {path} stands. Go on with {flag}."

    def stands(self, checkpoint: Path | None) -> None:
        self._standing = checkpoint
        if ranks.rank() == 0:
            launching.leave_word(str(self))

    def save(self) -> None:
        if self.step != self.job.progress.step:
            self.revise(weights=True)

    def revise(self, weights: bool = False) -> None:
        """Bring this step's checkpoint up to date: its progress, the hooks' state and, if asked, the engine's."""
        contents = self._contents()
        guard.agree(may_stop=False)
        try:
            self._write(contents, weights)
        except (InputError, TrainingError) as error:
            raise guard.Halted(error) from None
        # While every step is skipped, the newest checkpoints may be what is wrong.
        if ranks.rank() == 0 and self.job.progress.skips_in_a_row < 2:
            guard.attempt("removing old checkpoints", self._retain, patient=True)

    def rescue(self, error: Exception) -> None:
        """Save what can be saved before `error` ends the run, and remove nothing."""
        before = self.folder.path
        found = self.folder.follow()
        notes = [fate(before, found)] if found != before else []
        if self._standing and self._standing.is_relative_to(before):
            self.stands(found / self._standing.relative_to(before) if found else None)
        if found and self.job.engine.updates and self.step != self.job.progress.step:
            try:
                self._write(self._contents(), weights=True)
            except (InputError, TrainingError) as failure:
                notes.append(str(failure))
        for note in notes:
            if note not in str(error):
                error.add_note(note)

    def export(self) -> None:
        if ranks.rank() == 0:
            guard.attempt("exporting the weights", self._export, patient=True)
        else:
            watchdog.current().at("exporting the weights", patient=True)
        guard.agree(may_stop=False)

    def _retain(self) -> None:
        with self.folder.writing():
            store.retain(self.folder.path, self.job.config.checkpoint.keep, self.job.progress.best_step)

    def _export(self) -> None:
        path = store.checkpoint_path(self.folder.path, self.job.progress.step)
        export_weights(CheckpointSource(path, read_manifest(path)), self.folder.path / WEIGHTS)

    def _contents(self) -> Contents:
        self.reports.write(sync=True)
        self.job.progress.ending = any(ranks.all_gather_object(self.run.stop_requested))
        return Contents(dataclasses.asdict(self.job.progress), to_json(self.job.config), *self.hooks.state_dict())

    def _write(self, contents: Contents, weights: bool) -> None:
        step = self.job.progress.step
        watchdog.current().at(f"saving step {step}", patient=True)
        path = store.checkpoint_path(self.folder.path, step)
        with self.job.engine.buffers_set_aside():
            save_checkpoint(path, self.job.engine.snapshot(), contents, weights)
        self.step, self.saved_at = step, time.monotonic()
        self.stands(path)
