"""Lays the shards of Gemini's chunks in a file.

Gemini makes a shard anew each time that it releases or reduces a chunk. So each shard has a home in the file, and
Gemini is given a copy of it just before it needs one on the device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zerotrain.engine.backends.contract import Offload
from zerotrain.engine.backends.patching import patch
from zerotrain.runtime.disk.offload_file import OffloadFile


class ChunkHomes:
    def __init__(self, file: OffloadFile, offload: Offload) -> None:
        self._file = file
        self._has_shards = offload.shards_file is not None
        # By chunk.
        self.homes: dict[Any, torch.Tensor] = {}

    def take_closed(self, manager: Any) -> None:
        """While Gemini fills its chunks. One is cut into shards as it is closed."""
        for group, chunks in manager.chunk_groups.items():
            if self._has_shards or group.startswith("fp32_param"):
                for chunk in chunks:
                    if chunk.chunk_temp is None and chunk not in self.homes:
                        self._store(chunk)

    def follow(self, manager: Any) -> None:
        """Once all chunks are closed."""
        self.take_closed(manager)
        if not self._has_shards:
            return
        patch(manager, "access_chunk", functools.partial(self._access, manager.access_chunk))
        patch(manager, "release_chunk", functools.partial(self._release, manager.release_chunk))
        # Gemini calls it when a gradient is reduced and ready to be offloaded.
        patch(manager, "move_chunk", lambda chunk, *_, **__: self._store(chunk))
        accumulate = functools.partial(self._accumulate, manager.rearrange_accumulated_grad_chunk)
        patch(manager, "rearrange_accumulated_grad_chunk", accumulate)

    def copy_masters(self, chunk: Any) -> None:
        self._file.write(self.homes.get(chunk, chunk.payload), self._file.fetch(self.homes[chunk.paired_chunk]))

    def _store(self, chunk: Any) -> None:
        if chunk.is_gathered or self._file.holds(chunk.cuda_shard):
            return
        if chunk not in self.homes:
            self.homes[chunk] = self._file.empty(chunk.shard_size, chunk.dtype)
        self._file.write(self.homes[chunk], chunk.cuda_shard)
        chunk.cuda_shard = self.homes[chunk]

    def _fetch(self, chunk: Any) -> None:
        if not chunk.is_gathered:
            chunk.cuda_shard = self._file.fetch(chunk.cuda_shard)

    def _access(self, access: Callable[..., Any], chunk: Any, **arguments: Any) -> Any:
        self._fetch(chunk)
        return access(chunk, **arguments)

    def _release(self, release: Callable[..., None], chunk: Any) -> None:
        """Weights come back as they went, so nothing is written."""
        release(chunk)
        if not chunk.is_gathered:
            chunk.cuda_shard = self.homes[chunk]

    def _accumulate(self, rearrange: Callable[..., Any], chunk: Any) -> Any:
        self._fetch(chunk.grad_chunk)
        return rearrange(chunk)
