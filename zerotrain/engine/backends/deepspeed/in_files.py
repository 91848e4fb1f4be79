"""Lays the shards of DeepSpeed's stage 3 in a file.

DeepSpeed's own NVMe offload is part of its update, which never runs here. So it is told of no offload, and is given
host tensors in place of the buffers that it would make.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero import stage3

from zerotrain.engine.backends.contract import Offload
from zerotrain.engine.backends.patching import patch, patched
from zerotrain.engine.backends.stored_gradients import StoredGradients
from zerotrain.runtime import devices
from zerotrain.runtime.disk.offload_file import OffloadFile

_Zero = stage3.DeepSpeedZeroOptimizer_Stage3


def move_shard(file: OffloadFile, parameter: Any) -> None:
    """For a parameter that has just been partitioned."""
    file.move_in(parameter.ds_tensor)
    patch(parameter, "all_gather_coalesced", functools.partial(_gather, file, parameter.all_gather_coalesced))
    # DeepSpeed calls this one for each parameter as it starts.
    gather_alone = parameter.all_gather
    patch(parameter, "all_gather", lambda group=None: _gather(file, gather_alone, group or [parameter]))


@contextlib.contextmanager
def starting(offload: Offload) -> Iterator[None]:
    """Around `deepspeed.initialize`."""
    with contextlib.ExitStack() as patches:
        if offload.masters_file:
            make_masters = functools.partialmethod(_make_masters, offload.masters_file)
            patches.enter_context(patched(_Zero, "_create_fp32_partitions", make_masters))
            # It would give the masters gradients, on the device.
            patches.enter_context(patched(_Zero, "initialize_optimizer_states", lambda _zero: None))
        if offload.shards_file:
            patches.enter_context(patched(stage3, "defragment", functools.partial(_end_to_end, offload.shards_file)))
            set_up = functools.partialmethod(_Zero._setup_for_real_optimizer, allocate_grad_partitions=False)
            patches.enter_context(patched(_Zero, "_setup_for_real_optimizer", set_up))
        yield


def store_gradients(file: OffloadFile, zero: Any, parameters: Mapping[str, Any]) -> StoredGradients:
    """From now on, each gradient goes to the file once it has been reduced."""
    stored = StoredGradients(file)
    names = {parameter.ds_id: name for name, parameter in parameters.items()}

    def partition_grads(reduced: Sequence[Any], shards: Sequence[torch.Tensor]) -> None:
        for parameter, shard in zip(reduced, shards, strict=True):
            stored.add(names[parameter.ds_id], shard)
            if devices.on_gpu():
                parameter.grad.record_stream(torch.cuda.current_stream())
            parameter.grad = None

    patch(zero, "partition_grads", partition_grads)
    # It lists these after each backward pass, for its own update.
    patch(zero, "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition", dict.fromkeys(names))
    return stored


def _gather(file: OffloadFile, gather: Callable[..., Any], parameters: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    with file.at_hand([parameter.ds_tensor for parameter in parameters], to_change=False):
        return gather(parameters, *args, **kwargs)


def _end_to_end(file: OffloadFile, shards: Sequence[torch.Tensor]) -> torch.Tensor:
    lengths = [len(shard) for shard in shards]
    flat = file.empty(sum(lengths), shards[0].dtype)
    for shard, home in zip(shards, flat.split(lengths), strict=True):
        file.write(home, shard)
        shard.data = home
    return flat


def _make_masters(zero: Any, file: OffloadFile) -> None:
    """In fp32 the working shards are their own masters."""
    for working in zero.fp16_partitioned_groups_flat:
        masters = working if working.dtype == torch.float32 else file.copy(file.fetch(working).float())
        zero.fp32_partitioned_groups_flat.append(masters)
