"""Brings all ranks out of a pass in which one has run out of memory, so that they can save and go on.

The others then wait in collectives that the one will never join. So each rank has a thread that hears of it through the
job's store, and breaks that rank's connections. Every rank gets an error, and all join the job anew.
"""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from zerotrain.errors import TrainingError
from zerotrain.runtime import devices
from zerotrain.runtime.faults import failure
from zerotrain.runtime.mesh import ranks

T = TypeVar("T")

_POLL_SECONDS = 0.5
_KEY = "ran out"


class OutOfMemory(TrainingError):
    """`redo_in` is the run folder, if a resume there would begin with the very step that failed."""

    redo_in: Path | None = None


class Retreat:
    """All ranks make one together. It serves for one retreat."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._is_possible = ranks.size() == 1 or ranks.can_interrupt()
        self._store = ranks.mesh.new_store("retreat", failure.lasting_store())
        self._finished = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="zerotrain-retreat", daemon=True)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self._listener.start()
        try:
            yield
        finally:
            self._finished.set()
            # A call to a store whose host has gone silent never returns.
            self._listener.join(_POLL_SECONDS)

    def attempt(self, doing: str, work: Callable[[], T], is_whole: Callable[[], bool], settle: Callable[[], None]) -> T:
        """What `work` returns. If it runs out of memory on any rank, all raise OutOfMemory, and are joined again.

        That takes a state which `is_whole` still. `settle` waits for any thread that needs its connections.
        """
        try:
            return work()
        except Exception as error:
            is_own = failure.is_out_of_memory(error)
            if not (self._is_possible and is_whole() and (is_own or self._has_been_called())):
                raise
            settle()
            if is_own:
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                self._store.compare_set(_KEY, "", f"Rank {ranks.rank()} ran out of memory {doing}: {cause}")
            self._listener.join()
            # The device may still be working on tensors that go with the error.
            devices.synchronize()
        # The error's frames held the pass's activations.
        gc.collect()
        text = self._store.get(_KEY).decode()
        if ranks.size() > 1:
            ranks.join_anew(self._timeout)
        raise OutOfMemory(text)

    def _has_been_called(self) -> bool:
        try:
            return self._store.check([_KEY])
        except RuntimeError:
            # The store has gone with another rank.
            return False

    def _listen(self) -> None:
        while ranks.size() > 1 and not self._finished.wait(_POLL_SECONDS):
            if self._has_been_called():
                ranks.interrupt()
                return
