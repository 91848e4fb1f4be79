"""Restores what a run changes in the process of a program that goes on afterwards."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch

from zerotrain.runtime import devices, seeds


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """The process group stays, since the engines keep hold of it and the program may go on to use it."""
    variables = dict(os.environ)
    threads = torch.get_num_threads()
    scheduler = os.sched_getscheduler(0)
    paths = list(sys.path)
    try:
        with seeds.state_kept(gpu=False), devices.arithmetic_kept():
            yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        sys.path[:] = paths
        torch.set_num_threads(threads)
        if os.sched_getscheduler(0) != scheduler:
            os.sched_setscheduler(0, scheduler, os.sched_param(0))
