"""Faults for the simulated GPU to find, and their cures. Run with "faults" or "cures"."""

import os
import sys

import pytest
import torch
import torch.distributed as dist


def read_on_another_stream(cured):
    side, values = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    values.add_(1)  # written
    if cured:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()  # read
    torch.cuda.synchronize()


def free_what_another_stream_reads(cured):
    side, values = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()  # still reading
    if cured:
        values.record_stream(side)
    del values  # freed
    torch.ones(4, device="cuda")  # reused
    torch.cuda.synchronize()


def use_a_collectives_result(cured):
    values = torch.ones(4, device="cuda")
    handle = dist.all_reduce(values, async_op=True)  # reducing
    if cured:
        handle.wait()
    values.sum()  # used
    torch.cuda.synchronize()


def what_a_gpu_refuses():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2))
    target = torch.zeros(2).pin_memory().copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert target.tolist() == [0, 0], "an asynchronous copy has not landed before a wait"
    torch.cuda.synchronize()
    assert target.tolist() == [1, 1]
    if (child := os.fork()) == 0:
        with pytest.raises(RuntimeError, match="forked subprocess"):
            torch.ones(2, device="cuda")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    what_a_gpu_refuses()
    for program in (read_on_another_stream, free_what_another_stream_reads, use_a_collectives_result):
        program(cured=sys.argv[1] == "cures")
    print("ran to its end")
