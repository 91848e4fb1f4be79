"""Some of these tests train in pytest's own process, which the tests of other files must find as it was."""

import pytest
import torch.distributed as dist

from zerotrain.runtime import process_state
from zerotrain.runtime.allocator import page_pool


@pytest.fixture(scope="module", autouse=True)
def process_as_it_was():
    with process_state.kept():
        yield
    page_pool.use(False)
    if dist.is_initialized():
        dist.destroy_process_group()
