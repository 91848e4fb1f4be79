"""Runs ColossalAI where there is no GPU, through its own extension point for accelerators."""

import contextlib
from typing import Any

import torch.distributed as dist
from colossalai.accelerator import CpuAccelerator, set_accelerator
from colossalai.zero.gemini.chunk import chunk
from colossalai.zero.low_level import _utils, low_level_optim

from zerotrain.engine.backends import host_collectives
from zerotrain.engine.backends.patching import patch


class _HostAsDevice(str):
    """torch reads it as "cpu". Gemini reads its `type`, and so keeps "device" and "offloaded" shards apart."""

    type = "cuda"


class _NoStream:
    def synchronize(self) -> None:
        """Work on the host is done when its call returns."""

    def wait_stream(self, _other: Any) -> None:
        """See `synchronize`."""


class _HostAccelerator(CpuAccelerator):
    """ZeRO asserts that the accelerator is called "cuda", and calls stream methods that ColossalAI's CPU one lacks."""

    def __init__(self) -> None:
        super().__init__()
        self._name = "cuda"

    def get_current_device(self) -> _HostAsDevice:
        return _HostAsDevice("cpu")

    def device_count(self) -> int:
        return 1

    def synchronize(self, device: Any = None) -> None:
        """Work on the host is done when its call returns."""

    def Stream(self, *_args: Any, **_kwargs: Any) -> _NoStream:
        return _NoStream()

    def current_stream(self, device: Any = None) -> _NoStream:
        return _NoStream()

    def stream(self, _stream: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _HostDistributed:
    """torch.distributed, as ColossalAI's ZeRO modules see it."""

    all_gather_into_tensor = staticmethod(host_collectives.all_gather)
    reduce_scatter_tensor = staticmethod(host_collectives.reduce_scatter)

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)


def use_host_collectives() -> None:
    for module in (chunk, low_level_optim, _utils):
        patch(module, "dist", _HostDistributed())


def adapt_to_cpu() -> None:
    set_accelerator(_HostAccelerator())
