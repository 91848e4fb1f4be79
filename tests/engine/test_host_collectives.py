"""The pairwise collectives against plain sums, on threads that each have a process group."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from zerotrain.engine.backends import host_collectives


def on_ranks(count, work):
    store = dist.HashStore()

    def rank_main(rank):
        settings = dist.ProcessGroupGloo._Options()
        settings._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        settings._timeout = timedelta(seconds=60)
        group = dist.ProcessGroupGloo(store, rank, count, settings)
        result = work(group)
        group.barrier().wait()
        return result

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(rank_main, range(count)))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("length", [0, 5])
@pytest.mark.parametrize("in_place", [False, True])
def test_results(count, length, in_place):
    inputs = torch.arange(count * count * length, dtype=torch.float32).square().view(count, count, length)

    def work(group):
        whole = inputs[group.rank()].clone()
        share = whole[group.rank()] if in_place else torch.empty(length)
        host_collectives.reduce_scatter(share, whole.view(-1), group=group).wait()
        reduced = share.clone()
        host_collectives.all_gather(whole.view(-1), share, group=group).wait()
        return reduced, whole

    for rank, (reduced, whole) in enumerate(on_ranks(count, work)):
        assert torch.equal(reduced, inputs.sum(0)[rank]) and torch.equal(whole, inputs.sum(0))
