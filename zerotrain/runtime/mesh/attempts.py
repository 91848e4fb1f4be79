"""Keeps a restarted job's ranks from reading the addresses that its dead ranks left in torchrun's store."""

import time
import uuid

import torch.distributed as dist


def attempt_store(store: dist.Store, rank: int, count: int, seconds: float) -> dist.Store:
    """The part of `store` that only the living ranks share. All of them call this.

    torchrun's restart count cannot name it, as each host keeps its own. So every rank posts a new name, and rank 0
    answers each with the attempt's. An answer to a dead rank's name is never read.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asking/{rank}", own)
        attempt = store.get(f"answer/{own}").decode()
        store.add(f"answered/{attempt}", 1)
        return dist.PrefixStore(attempt, store)
    deadline = time.monotonic() + seconds
    while (answered := store.add(f"answered/{own}", 0)) < count - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {answered + 1} of {count} ranks joined within {seconds:g} s.")
        for other in range(1, count):
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", own)
        time.sleep(0.01)
    return dist.PrefixStore(own, store)
