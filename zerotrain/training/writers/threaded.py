"""Runs a writer on a thread of its own, so that neither its errors nor its stalls reach the training."""

import copy
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerotrain.protocols import RunStart, has
from zerotrain.runtime import console
from zerotrain.training.writers.meters import Record

log = logging.getLogger(__name__)

# Beyond this many waiting records, the oldest are dropped.
_MOST_WAITING = 100_000
_STALL_SECONDS = 60.0
_RETRY_SECONDS = 60.0


class ThreadedWriter:
    """Records wait for as long as the writer cannot be opened. Those of a `write` that fails are not given again."""

    def __init__(self, writer: Any, key: str) -> None:
        self.writer = writer
        self.name = f"{key} ({type(writer).__name__})"
        self._records = deque[Record](maxlen=_MOST_WAITING)
        # Pictures and texts, each with its step and the method that takes it.
        self._shown = deque[Any](maxlen=_MOST_WAITING)
        self._status: str | None = None
        self._changed = threading.Condition()
        self._said = set[str]()
        self._busy_since: float | None = None
        self._has_ended = False

    def open(self, start: RunStart) -> None:
        self._busy_since = time.monotonic()
        threading.Thread(target=self._serve, args=(copy.deepcopy(start),), daemon=True).start()

    def write(self, records: list[Record]) -> None:
        # The writer's thread may clear it at any moment, so it is read once.
        busy_since = self._busy_since
        if busy_since and time.monotonic() - busy_since > _STALL_SECONDS:
            self._warn_once("stall", f"has not answered for {_STALL_SECONDS:g} s. Its records wait")
        if len(self._records) + len(records) > _MOST_WAITING:
            self._warn_once("full", f"is {_MOST_WAITING:,} records behind, so the oldest are dropped")
        with self._changed:
            self._records.extend(map(dict, records))
            self._changed.notify_all()

    def write_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        self._show("write_pictures", step, dict(pictures))

    def write_texts(self, step: int, texts: Mapping[str, Any]) -> None:
        self._show("write_texts", step, copy.deepcopy(texts))

    def close(self, status: str) -> None:
        with self._changed:
            self._status = status
            self._changed.notify_all()

    def wait(self, deadline: float) -> bool:
        """Whether it has come to rest by then: after its opening, or after its closing."""
        with self._changed:
            return self._changed.wait_for(self._is_at_rest, deadline - time.monotonic())

    def give_up(self) -> None:
        log.warning(f"{self.name} has not finished in time, and may lack some records. metrics.jsonl has them all.")

    def _show(self, method: str, step: int, content: Mapping[str, Any]) -> None:
        with self._changed:
            self._shown.append((method, step, content))
            self._changed.notify_all()

    def _is_at_rest(self) -> bool:
        return self._has_ended if self._status else self._busy_since is None

    def _serve(self, start: RunStart) -> None:
        is_open = self._call("open", start)
        while not is_open and not self._status:
            with self._changed:
                self._changed.wait_for(lambda: self._status, _RETRY_SECONDS)
            is_open = self._call("open", start)
        while is_open:
            with self._changed:
                self._changed.wait_for(lambda: self._records or self._shown or self._status)
                records = list(self._records)
                shown = deque(self._shown)
                status = self._status
                self._records.clear()
                self._shown.clear()
            self._deliver(records, shown)
            if status:
                self._call("close", status)
                break
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _deliver(self, records: list[Record], shown: deque[Any]) -> None:
        """In the order of the steps, since some trackers cannot go back."""
        for method, step, content in shown:
            before = [record for record in records if record["step"] <= step]
            if before:
                self._call("write", before)
                records = records[len(before) :]
            if content:
                self._call(method, step, content)
        if records:
            self._call("write", records)

    def _call(self, method: str, *arguments: Any) -> bool:
        self._busy_since = time.monotonic()
        try:
            if has(self.writer, method):
                getattr(self.writer, method)(*arguments)
            return True
        except (Exception, SystemExit) as error:
            self._warn_once(method, f"failed in {method} with {type(error).__name__}: {error}", traceback.format_exc())
            return False
        finally:
            with self._changed:
                self._busy_since = None
                self._changed.notify_all()

    def _warn_once(self, kind: str, text: str, details: str = "") -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning(f"{self.name} {text.rstrip('.')}. Training goes on, and metrics.jsonl has every record.")
            console.log_only(details)
