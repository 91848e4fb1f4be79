"""Passes stop signals, errors and places between the ranks' watchdogs, through the job's store."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from typing import Any

from zerotrain.runtime.faults import failure, stacks
from zerotrain.runtime.faults.watch import Watch
from zerotrain.runtime.mesh import ranks

_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 1.5
_PLACES_SHOWN = 8
_relays = itertools.count()


class Relay(threading.Thread):
    """It has a thread of its own, since a call to a store whose host has gone silent never returns."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(daemon=True)
        self.watch = watch
        self._prefix = f"relay{next(_relays)}"
        self._dismissed = threading.Event()
        self._asking = False
        self._places: dict[int, str] = {}
        # The error with which this rank leaves the run.
        self.last_word: str | None = None

    def run(self) -> None:
        store = None
        is_last = False
        while not is_last:
            if (is_last := self._dismissed.wait(_POLL_SECONDS)) and not self.last_word:
                return
            # The store may have gone with a rank or a launcher.
            with contextlib.suppress(RuntimeError):
                if ranks.has_joined() and ranks.size() > 1:
                    store = store or failure.shared_store(self._prefix)
                    self._pass_alarms(store)
                    self._pass_places(store)

    def dismiss(self) -> None:
        self._dismissed.set()
        self.join(_ANSWER_SECONDS)

    def everyones_place(self) -> str:
        """One line for each place, those that hold the job up first."""
        self._asking = True
        time.sleep(_ANSWER_SECONDS * (ranks.size() > 1))
        known = self._places | {ranks.rank(): stacks.place(self.watch)}
        found = defaultdict(list)
        for rank in range(ranks.size()):
            found[known.get(rank, f"does not answer: rank {ranks.rank()} has lost contact with it")].append(rank)
        places = sorted(found, key=lambda text: text.startswith(stacks.WAITING))[:_PLACES_SHOWN]
        more = {text: f" (and {len(found[text]) - 1} more)" * (len(found[text]) > 1) for text in places}
        return "\n".join(f"rank {found[text][0]}{more[text]} {text}" for text in places)

    def _pass_alarms(self, store: Any) -> None:
        watch = self.watch
        if watch.stop_signal:
            store.compare_set("stop", "", str(watch.stop_signal))
        if watch.error:
            store.compare_set("failing", "", "yes")
        if self.last_word:
            store.compare_set("raised", "", self.last_word)
        if not watch.peers_error and store.check(["raised"]):
            watch.peers_error = store.get("raised").decode()
        if store.check(["stop"]):
            watch.hear(int(store.get("stop")))
        if not watch.failing and store.check(["failing"]):
            watch.alarmed_at = time.monotonic()
            watch.failing = True

    def _pass_places(self, store: Any) -> None:
        if self._asking:
            store.compare_set("where", "", "asked")
        if store.check(["where"]):
            store.set(f"where/{ranks.rank()}", stacks.place(self.watch))
        for rank in range(ranks.size()) if self._asking else ():
            if rank not in self._places and store.check([f"where/{rank}"]):
                self._places[rank] = store.get(f"where/{rank}").decode()
