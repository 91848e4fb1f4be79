"""Keeps track of which stretches of a file are free."""

import bisect
from collections import deque
from typing import NamedTuple


class Extent(NamedTuple):
    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


class FreeExtents:
    """The lowest stretch that fits is taken, so a step that repeats gets the same places again."""

    def __init__(self) -> None:
        self._free: list[Extent] = []
        # A tensor may die on any thread, and in the middle of `take`. So its extent waits here.
        self._returned = deque[Extent]()

    def give_back(self, extent: Extent) -> None:
        self._returned.append(extent)

    def take(self, length: int) -> Extent | None:
        self._merge_returned()
        for i, free in enumerate(self._free):
            if free.length > length:
                self._free[i] = Extent(free.start + length, free.length - length)
                return Extent(free.start, length)
            if free.length == length:
                return self._free.pop(i)
        return None

    def free_before(self, end: int) -> int:
        """The length of the free stretch that stops at `end`."""
        self._merge_returned()
        if self._free and self._free[-1].stop == end:
            return self._free[-1].length
        return 0

    def certain_room(self, largest: int) -> int:
        """How many bytes can be taken in any order, if no request is above `largest`."""
        self._merge_returned()
        return sum(max(0, free.length - largest) for free in self._free)

    def _merge_returned(self) -> None:
        while self._returned:
            start, length = self._returned.popleft()
            i = bisect.bisect(self._free, (start, length))
            if i < len(self._free) and self._free[i].start == start + length:
                length += self._free.pop(i).length
            if i and self._free[i - 1].stop == start:
                i -= 1
                start, earlier = self._free.pop(i)
                length += earlier
            self._free.insert(i, Extent(start, length))
