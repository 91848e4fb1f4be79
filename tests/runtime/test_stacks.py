import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from zerotrain.runtime.faults import stacks
from zerotrain.runtime.faults.watch import Watch


def test_a_wait_keeps_its_first_time_and_not_its_callers_tensors():
    store, watch, held = dist.HashStore(), Watch(), []

    def join(rank):
        weights = torch.zeros(1)
        held.append(weakref.ref(weights))
        dist.distributed_c10d._store_based_barrier(rank, store, "group", 2, timedelta(seconds=60))

    watch.thread = threading.Thread(target=join, args=[0])
    watch.thread.start()
    deadline = time.monotonic() + 30
    while stacks.waiting_since(watch) != stacks.waiting_since(watch):
        assert time.monotonic() < deadline
    join(1)
    watch.thread.join()
    assert [reference() for reference in held] == [None, None]
