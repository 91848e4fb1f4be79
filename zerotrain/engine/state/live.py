"""Slots that lie in the ranks' memory, read as those of a checkpoint are."""

from collections.abc import Mapping
from typing import Any

import torch

from zerotrain.checkpoint.snapshot import Slot
from zerotrain.runtime.mesh import ranks
from zerotrain.runtime.mesh.reshard import NOTHING, Move, move


class LiveSource:
    """All ranks build this, and make the same reads in the same order. A slot is freed as it is read."""

    def __init__(self, slots: dict[str, dict[str, Slot]], records: Mapping[str, Any]) -> None:
        self._slots = slots
        self._records = dict[str, Any]()
        self._forms: dict[str, dict[str, tuple[tuple[int, ...], torch.dtype]]] = {}
        self._runs: dict[tuple[str, str], list[tuple[int, int]]] = {}
        own = [
            (name, kind, slot.shape, slot.values.dtype, (slot.start, slot.start + len(slot.values)))
            for name, kinds in slots.items()
            for kind, slot in kinds.items()
        ]
        for rank, (described, of_rank) in enumerate(ranks.all_gather_object((own, records))):
            self._records |= of_rank
            for name, kind, shape, dtype, run in described:
                self._forms.setdefault(name, {})[kind] = shape, dtype
                self._runs.setdefault((name, kind), [NOTHING] * ranks.size())[rank] = run

    def has(self, name: str, kind: str) -> bool:
        return (name, kind) in self._runs

    def kinds(self, name: str) -> list[str]:
        return list(self._forms.get(name, ()))

    def shape(self, name: str, kind: str) -> tuple[int, ...]:
        return self._forms[name][kind][0]

    def optimizer(self, name: str) -> Any:
        return self._records.get(name)

    def read(self, name: str, kind: str, start: int, stop: int) -> torch.Tensor:
        run = torch.empty(stop - start, dtype=self._forms[name][kind][1])
        slot = self._slots.get(name, {}).pop(kind, None)
        wanted = ranks.all_gather(torch.tensor([start, stop])).tolist()
        move([Move(slot.tensor() if slot else run[:0], self._runs[name, kind], run, wanted)])
        return run
