"""Own loops that cannot have the plain loop's result. Run as a program, it writes what each rank was told."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import torch
from torch import nn

import zerotrain
from tests.contract.cases import values_of
from zerotrain.config.read.resolving import check_config
from zerotrain.errors import InputError
from zerotrain.runtime.mesh import ranks
from zerotrain.session import run_on_new_ranks


class Net(nn.Module):
    def __init__(self, habit=lambda _model, x: x):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.habit, self.kept = habit, [self.head.bias]

    def forward(self, x):
        return self.head(self.norm(self.body(self.habit(self, x)))).square().mean()


def passes(engine, between=lambda: None):
    for _ in range(2):
        engine.forward(torch.randn(3, 4))
        engine.backward()
        between()


def thaw_in_forward(wrap):
    passes(wrap(Net(lambda model, x: model.body.requires_grad_() and x)))


def thaw_within_a_step(wrap):
    engine = wrap(Net())
    passes(engine, engine.model.body.requires_grad_)


def thaw_on_one_rank(wrap):
    engine = wrap(Net())
    engine.model.body.requires_grad_(ranks.rank() == 1)
    passes(engine)
    engine.step()


class Adding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0)


def kept_reference(wrap):
    passes(wrap(Net(lambda model, x: Adding.apply(x, model.kept[0]))))


def lazy_layer(wrap):
    wrap(nn.Sequential(nn.LazyLinear(2)))


def second_derivative(wrap):
    def penalty(model, x):
        return torch.autograd.grad(model.norm(x.requires_grad_()).exp().sum(), x, create_graph=True)[0]

    passes(wrap(Net(penalty), sync_bn=True))


def shared_parameter(wrap):
    first, second = Net(), Net()
    second.head = first.head
    engine, _ = wrap(first), wrap(second)
    passes(engine)


def synchronised_guest(wrap):
    guest = wrap(Net(), sync_bn=True).model
    passes(wrap(Net(lambda _model, x: guest.norm(x))))


def early_step(wrap):
    model = Net()
    optimizer = torch.optim.NAdam(model.parameters())
    passes(wrap(model, optimizer), optimizer.step)


def no_average(wrap):
    with wrap(Net()).averaged():
        pass


MISUSES = {
    thaw_in_forward: ["body.bias was thawed inside the model's forward", "set_epoch"],
    thaw_within_a_step: ["body.bias was thawed between two micro-batches", "set_epoch"],
    thaw_on_one_rank: ["body.weight requires a gradient on some ranks only"],
    kept_reference: ["head.bias", "Read it from its module"],
    lazy_layer: ["0.weight belongs to a lazy layer", "call the model once"],
    second_derivative: ["norm is a synchronised BatchNorm", "create_graph"],
    shared_parameter: ["head", "Each parameter belongs to one engine"],
    synchronised_guest: ["norm is a synchronised BatchNorm", "sync_bn=False"],
    early_step: ["Call forward and backward 2 times"],
    no_average: ["ema=dict("],
}


def message_of(misuse, zero):
    with contextlib.ExitStack() as engines:

        def wrap(model, optimizer=None, **settings):
            settings |= dict(backend="torch", zero=zero, accumulate=2)
            return engines.enter_context(
                contextlib.closing(zerotrain.wrap(model, engine=settings, optimizer=optimizer))
            )

        try:
            misuse(wrap)
        except InputError as error:
            return str(error)
    return None


def try_all(out, _config):
    found = {f"{misuse.__name__} {zero}": message_of(misuse, zero) for zero in (1, 3) for misuse in MISUSES}
    (out / f"{ranks.rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    config = check_config(values_of("adamw", backend="torch", timeout=120))
    sys.exit(run_on_new_ranks(functools.partial(try_all, Path(sys.argv[1])), config, 2))
