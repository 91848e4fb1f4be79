"""Models with a planted fault, to show that the runner tells each outcome from the others."""

import functools
import os
import signal
import threading

import torch.distributed as dist
from torch import nn

import zerotrain
from tests.zoo import tasks
from tests.zoo.architecture import Architecture

# The oracle builds each model first, and must get a sound one.
_built = set()


def _steeper(output):
    """The same values, with a gradient that is 2% too large."""
    return output + 0.02 * (output - output.detach())


def _refuse(text, _output):
    raise zerotrain.InputError(text)


_FAULTS = {
    "planted_gradient": _steeper,
    "planted_refusal": functools.partial(_refuse, "net.2 cannot be trained."),
    "planted_nameless": functools.partial(_refuse, "Something cannot be trained."),
    "planted_death": lambda _output: os.kill(os.getpid(), signal.SIGKILL),
    "planted_hang": lambda _output: threading.Event().wait(),
    "planted_nothing": lambda output: output,
}


def _make(name, sequential):
    net = sequential(nn.Flatten(), nn.Linear(12, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, tasks.CLASSES))
    if name in _built and dist.get_rank() == 1:
        net[2].register_forward_hook(lambda _module, _inputs, output: _FAULTS[name](output))
    _built.add(name)
    return net


PLANTED = {
    name: Architecture(name, "planted", "torch.nn:Sequential", functools.partial(_make, name), tasks.classifying(2, 2))
    for name in _FAULTS
}
