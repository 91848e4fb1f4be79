"""Habits that some or all stages cannot train. `words` are in the error, and `fine_if_whole` ones train elsewhere."""

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tests.habits.models import SAMPLES, WIDTH, Base

_OWN_BACKWARD = "is used in a backward pass of the model's own"


class OwnRows(Base):
    words = ["different values into table.weight", "alike on every rank"]

    def build(self):
        self.table = nn.Embedding(SAMPLES, WIDTH, max_norm=1.0)

    def middle(self, hidden, batch):
        return hidden + self.table(batch["i"])


class Complex(Base):
    words = ["filter is torch.complex64", "view_as_real"]

    def build(self):
        self.filter = nn.Parameter(torch.ones(2, dtype=torch.cfloat))


class ThawedDouble(Base):
    words = ["origin is torch.float64", ".float()"]

    def build(self):
        self.origin = nn.Parameter(torch.ones(2, dtype=torch.float64), requires_grad=False)

    def set_epoch(self, epoch):
        self.origin.requires_grad_(epoch > 0)


class Replaced(Base):
    words = ["b.bias has been replaced", "copy_"]

    def middle(self, hidden, batch):
        self.b.bias = nn.Parameter(torch.zeros_like(hidden[0]))
        return hidden


class HeadReplaced(Base):
    words = ["b.weight has been replaced", "Build the model with all that it will need"]

    def after_step(self, is_first_rank):
        self.b = nn.Linear(WIDTH, WIDTH)


class LayerAdded(Base):
    words = ["extra.weight has been added"]

    def set_epoch(self, epoch):
        if epoch:
            self.extra = nn.Linear(WIDTH, WIDTH)


class RemovedOnOneRank(Base):
    words = ["a.weight has been removed"]

    def after_step(self, is_first_rank):
        if not is_first_rank:
            self.a = nn.Identity()


class Pruned(Base):
    words = ["b.weight has been renamed to b.weight_orig"]

    def after_step(self, is_first_rank):
        prune.l1_unstructured(self.b, "weight", 0.5)


class FrozenAndUnequal(Base):
    words = ["extra has been added", "not the same on all ranks"]

    def after_step(self, is_first_rank):
        self.extra = nn.Parameter(torch.full((2,), float(is_first_rank)), requires_grad=False)


class SharedMemory(Base):
    words = ["b.weight lies in the memory of a.weight"]

    def build(self):
        self.b.weight.data = self.a.weight.data.T


class GradientAfterTheStep(Base):
    words = ["b.bias.grad is used after the update", "grad_norm"]

    def after_step(self, is_first_rank):
        if self.b.bias.grad is not None:
            self.b.bias.grad.data.norm()


class _Writing(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


class WrittenAndRecomputed(Base):
    words, settings = ["a writes into its own weights"], {"engine.recompute": ["a"]}

    def build(self):
        self.a = _Writing(WIDTH, WIDTH)


class WrittenInHalf(WrittenAndRecomputed):
    words = ["a.weight is written in half precision", "half_weights=False"]
    settings = {"engine.precision": "bf16", "engine.half_weights": True}


class Scripted(Base):
    words, fine_if_whole = ["a.0 is scripted", "Use engine.zero="], True

    def build(self):
        self.a = nn.Sequential(torch.jit.script(nn.Sequential(self.a, nn.BatchNorm1d(WIDTH).eval())))


class CompiledTotal(Base):
    words = ['"loss" and "size_loss" come from one compiled function', "train.loss"]

    @staticmethod
    @torch.compile(backend="aot_eager")
    def losses(output):
        size = output.square().mean()
        return {"loss": output.mean() + size, "size_loss": size}

    def forward(self, batch):
        return self.losses(self.predict(batch))


class _Rerun(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach()
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.module(ctx.x.requires_grad_()).backward(gradient)
        return None, ctx.x.grad


class Reversible(Base):
    words = ["inner", _OWN_BACKWARD]

    def build(self):
        self.inner = nn.Linear(WIDTH, WIDTH)

    def middle(self, hidden, batch):
        return _Rerun.apply(self.inner, hidden)


class Reentrant(Reversible):
    words = ["inner", "use_reentrant=False"]

    def middle(self, hidden, batch):
        return checkpoint(self.inner, hidden, use_reentrant=True)


class BackwardInForward(Reversible):
    def middle(self, hidden, batch):
        self.inner(batch["x"]).sum().backward()
        return hidden


class Functorch(Base):
    words, fine_if_whole = ["b is gathered where torch.func's transforms run", "engine.zero=1"], True

    def middle(self, hidden, batch):
        return hidden + torch.func.grad(lambda x: self.b(x).tanh().sum())(batch["x"])


REFUSED = {name: value for name, value in dict(globals()).items() if hasattr(value, "words")}
