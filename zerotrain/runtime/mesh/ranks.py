"""The process group, and small exchanges between ranks that run on the host."""

import contextlib
import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zerotrain.errors import InputError
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import rendezvous, slurm

T = TypeVar("T")

# Decisions travel on a gloo group of their own, so they neither wait for the GPU nor queue behind gradients.
_control: Any = None
# A rank whose hook has failed votes while the others may be in that hook's own collectives. The two must not meet.
_votes: Any = None
# A hook may ask for weights on some ranks, while the others have gone on to any other exchange.
_side: Any = None
_on_one_host = False
# The watchdog names the rank that holds a job up, so it must come before a collective's own timeout.
_HEAD_START_SECONDS = 10
# Hosts may be slow to start, however short the limit for a step is.
_LEAST_MEETING_TIME = timedelta(minutes=5)


def join(timeout_seconds: float) -> None:
    """Join the job that a launcher started, or make a job of one rank. A second call only sets the variables."""
    global _control, _votes, _side, _on_one_host
    timeout = timedelta(seconds=timeout_seconds + _HEAD_START_SECONDS)
    backend = "nccl" if devices.on_gpu() else "gloo"
    slurm.adopt_task()
    launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not launched and size() == 1:
        # The engines read these variables even when the group exists.
        os.environ.update(RANK="0", WORLD_SIZE="1")
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if devices.on_gpu():
        # A scheduler may show each rank its own GPU alone. The engines take this variable for the GPU's number.
        os.environ["LOCAL_RANK"] = str(local_rank % devices.count())
        torch.cuda.set_device(local_rank % devices.count())
    elif launched and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # When ranks fill the cores, gloo's threads preempt the holder of a lock and then spin on it. Threads of
        # this scheduling class, which they inherit, do not preempt. Small collectives get about 3 times quicker.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = None
    if not has_joined():
        store, _on_one_host = _meet(launched, max(timeout, _LEAST_MEETING_TIME))
    if _on_one_host:
        rendezvous.keep_collectives_on_loopback()
    if has_joined():
        return
    if store is not None:
        place = int(os.environ["RANK"])
        count = int(os.environ["WORLD_SIZE"])
        dist.init_process_group(backend, store=store, rank=place, world_size=count, timeout=timeout)
    _control, _votes, _side = (dist.new_group(backend="gloo", timeout=timeout) for _ in range(3))
    if devices.on_gpu() and all_max(local_rank >= devices.count())[0]:
        _refuse_shared_gpus()


def has_joined() -> bool:
    return _votes is not None and dist.is_initialized()


def _refuse_shared_gpus() -> None:
    cards = all_gather_object(str(torch.cuda.get_device_properties(devices.current()).uuid))
    for place, card in enumerate(cards):
        if cards.index(card) != place:
            raise InputError(
                f"Ranks {cards.index(card)} and {place} have the same GPU, and each needs its own. "
                'Start one rank per GPU, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
            )


def _meet(launched: bool, timeout: timedelta) -> tuple[dist.Store | None, bool]:
    """The store for the process group, unless the program has made that, and whether all ranks are on one host."""
    if dist.is_initialized():
        return None, rendezvous.group_is_on_one_host(timeout)
    if launched:
        return rendezvous.meet(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), timeout)
    return dist.HashStore(), True


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if size() > 1:
        dist.barrier(group=_control)


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` over all ranks, in place."""
    if size() > 1:
        dist.all_reduce(tensor, group=_control if tensor.is_cpu else None)
    return tensor


def all_sum(*values: float) -> list[float]:
    """Each value summed over all ranks."""
    return all_reduce(torch.tensor(values, dtype=torch.float64)).tolist()


def all_max(*values: int, group: Any = None) -> list[int]:
    """Each value's maximum over all ranks."""
    tensor = torch.tensor(values, dtype=torch.int64)
    if size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group or _control)
    return tensor.tolist()


def vote(*values: int) -> list[int]:
    return all_max(*values, group=_votes)


def side_vote(*values: int) -> list[int]:
    return all_max(*values, group=_side)


def side_vote_within(seconds: float, *values: int) -> list[int]:
    """For ranks that may not all come. It raises RuntimeError after the time, and the job must then end."""
    tensor = torch.tensor(values, dtype=torch.int64)
    if size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_side, async_op=True).wait(timedelta(seconds=seconds))
    return tensor.tolist()


def all_gather(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank's `tensor`, along a new first axis."""
    if size() == 1:
        return tensor.unsqueeze(0)
    joined = tensor.new_empty((size(), *tensor.shape))
    dist.all_gather(list(joined.unbind()), tensor, group=_control if tensor.is_cpu else None)
    return joined


def broadcast(tensor: torch.Tensor) -> None:
    """Overwrite `tensor` with rank 0's."""
    if size() > 1 and tensor.numel():
        _broadcast(tensor.detach(), 0)


def _broadcast(tensor: torch.Tensor, source: int) -> None:
    """Between GPUs even a host tensor goes by way of the devices, whose links are much quicker than gloo."""
    dense = tensor.to(devices.current()).contiguous()
    dist.broadcast(dense.view(-1).view(torch.uint8), src=source, group=_control if dense.is_cpu else None)
    if dense is not tensor and rank() != source:
        tensor.copy_(dense)


def all_gather_object(value: T, group: Any = None) -> list[T]:
    """Every rank's `value`, on every rank."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=group or _control)
    return values


def gather_object(value: T, group: Any = None) -> list[T]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * size() if rank() == 0 else None
    if size() > 1:
        dist.gather_object(value, values, dst=0, group=group or _control)
    return values or []


def broadcast_object(value: T) -> T:
    """Rank 0's `value`, on every rank."""
    values = [value]
    if size() > 1:
        dist.broadcast_object_list(values, src=0, group=_control)
    return values[0]


def even_share(count: int) -> tuple[int, int]:
    """This rank's range when `count` things are cut into equal runs, the last ones shorter."""
    run = -(-count // size())
    return min(rank() * run, count), min((rank() + 1) * run, count)


def join_shares(share: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Fill the flat tensor `whole` from each rank's `even_share` of it."""
    start, stop = even_share(len(whole))
    whole[start:stop] = share
    if size() > 1 and len(whole):
        for source, run in enumerate(whole.split(-(-len(whole) // size()))):
            _broadcast(run, source)
    return whole
