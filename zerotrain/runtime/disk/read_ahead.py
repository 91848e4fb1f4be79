"""Brings what will be read next into the page cache, on a thread, while the rank computes."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from zerotrain.runtime.disk.extents import Extent

# How far the thread runs ahead. It is woken when half of that has been used.
_LEAD_BYTES = 64 * 2**20
# A step may leave out this many of the last one's reads, as when it takes another branch.
_MOST_SKIPPED = 256


class ReadAhead:
    """A step reads much what the step before it read, and in the same order. So that order is the forecast.

    A wrong forecast costs only time, since the rank makes each read itself all the same.
    """

    def __init__(self, warm: Callable[[Sequence[Extent]], None]) -> None:
        self._warm = warm
        self._thread = ThreadPoolExecutor(1, "zerotrain-read-ahead")
        self._last_rounds: dict[str, list[Extent]] = {}
        self._seen: list[Extent] = []
        self._forecast: list[Extent] = []
        self._bytes_before = [0]
        # How many of the forecast reads the rank has made, and how many the thread has been given.
        self._done = 0
        self._asked = 0

    def begin(self, kind: str) -> None:
        """A round of reads begins, which is like the last one of this kind."""
        self._forecast = self._last_rounds.get(kind, [])
        self._bytes_before = [0, *itertools.accumulate(extent.length for extent in self._forecast)]
        self._done = 0
        self._asked = 0
        self._seen = []
        self._last_rounds[kind] = self._seen
        self._keep_ahead()

    def note(self, extent: Extent) -> None:
        self._seen.append(extent)
        try:
            self._done = 1 + self._forecast.index(extent, self._done, self._done + _MOST_SKIPPED)
        except ValueError:
            return
        self._keep_ahead()

    def _keep_ahead(self) -> None:
        first = max(self._asked, self._done)
        position = self._bytes_before[self._done]
        if first == len(self._forecast) or self._bytes_before[first] - position > _LEAD_BYTES / 2:
            return
        self._asked = min(bisect.bisect(self._bytes_before, position + _LEAD_BYTES), len(self._forecast))
        self._thread.submit(self._warm, self._forecast[first : self._asked])
