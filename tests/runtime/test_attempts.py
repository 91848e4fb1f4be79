import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from zerotrain.runtime.mesh.rendezvous import attempt_store


def start(store, delays):
    def join(rank):
        time.sleep(delays[rank])
        return attempt_store(store, rank, len(delays), seconds=60)

    with ThreadPoolExecutor(len(delays)) as pool:
        return list(pool.map(join, range(len(delays))))


@pytest.mark.parametrize("delays", [(0, 0.1, 0.2), (0.2, 0, 0)])
def test_ranks_share_one_store_that_holds_nothing_of_the_attempt_before(delays):
    store = dist.HashStore()
    start(store, (0, 0, 0))[1].set("address", "dead")
    restarted = start(store, delays)
    assert not any(own.check(["address"]) for own in restarted)
    restarted[1].set("address", "alive")
    assert [own.get("address") for own in restarted] == [b"alive"] * 3


def test_a_rank_that_does_not_come_back_is_an_error():
    store = dist.HashStore()
    start(store, (0, 0))
    with pytest.raises(TimeoutError, match="Only 1 of 2 ranks"):
        attempt_store(store, 0, 2, seconds=0.1)
