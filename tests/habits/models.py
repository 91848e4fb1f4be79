"""Ordinary habits of models. Each class must train as it does in the plain loop, on every backend and stage."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, BATCH, SAMPLES = 6, 4, 8


class Samples:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, i):
        x, y = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(i))
        return dict(x=x, y=y, i=i)

    def collate(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return batch | dict(array=batch["x"].numpy().copy())


class Base(nn.Module):
    """`settings` change the config. With `resumes`, the run is saved half way, and a new model goes on from there."""

    settings, resumes = (), False

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.build()

    def build(self):
        pass

    def middle(self, hidden, batch):
        return hidden

    def predict(self, batch):
        return self.b(self.middle(self.a(batch["x"]).tanh(), batch))

    def forward(self, batch):
        return functional.mse_loss(self.predict(batch), batch["y"])


class EvalTeacher(Base):
    in_eval = "teacher"

    def build(self):
        self.teacher = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout()).eval()

    def middle(self, hidden, batch):
        return hidden + self.teacher(batch["x"]).detach()


class ArrivesInEval(Base):
    def build(self):
        self.eval()

    def set_plain_modes(self):
        self.train()

    def middle(self, hidden, batch):
        return hidden * (2 if self.a.training else 1)


class _Loadable(nn.Module):
    """Its loader leaves it in eval mode, as that of transformers does. `scale` shows the mode as dropout would."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH).requires_grad_(False)

    @classmethod
    def from_pretrained(cls):
        return cls().eval()

    def forward(self, x):
        return self.norm(self.layer(x)) * (0.5 if self.training else 1)


class LoadedBackbone(Base):
    """It trains, but for its frozen norm. Beside it are a frozen teacher, and one that is only asked."""

    resumes, in_eval = True, "backbone.norm, frozen, asked.norm"

    def build(self):
        self.backbone = _Loadable.from_pretrained()
        self.frozen = _Loadable.from_pretrained().requires_grad_(False)
        self.asked = _Loadable.from_pretrained()

    def set_plain_modes(self):
        self.backbone.training = True

    def middle(self, hidden, batch):
        with torch.no_grad():
            answer = self.asked(batch["x"])
        return self.backbone(hidden) + self.frozen(hidden) + answer


class DetachedTeacher(LoadedBackbone):
    """Only the graph shows which of them trains, so the first pass is made twice. That must leave no trace."""

    def build(self):
        super().build()
        self.register_buffer("calls", torch.zeros(()))
        self.norm = nn.SyncBatchNorm(WIDTH)

    def middle(self, hidden, batch):
        self.calls += self.training
        return self.backbone(self.norm(hidden)) * self.calls.clone() + self.asked(hidden).detach()


class LoadedAndThawed(Base):
    """A frozen backbone that trains from the second epoch on."""

    resumes, in_eval = True, "backbone"

    def build(self):
        self.backbone = _Loadable.from_pretrained().requires_grad_(False)
        self.is_plain = False
        self.steps = 0

    def set_plain_modes(self):
        self.is_plain = True

    def after_step(self, is_first_rank):
        self.steps += 1
        if self.steps == 2:
            self.backbone.layer.requires_grad_(True)
            if self.is_plain:
                self.backbone.training = True

    def middle(self, hidden, batch):
        return self.backbone(hidden)


class MomentumTeacher(Base):
    resumes = True

    def build(self):
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    @torch.no_grad()
    def follow(self):
        self.teacher.weight.mul_(0.5).add_(self.a.weight, alpha=0.5)
        self.teacher.bias.data = 0.5 * (self.teacher.bias.data + self.a.bias.data)

    def middle(self, hidden, batch):
        self.follow()
        return hidden + self.teacher(hidden)


class TeacherByHook(MomentumTeacher):
    def middle(self, hidden, batch):
        return hidden + self.teacher(hidden)

    def after_step(self, is_first_rank):
        if is_first_rank:
            assert self.b.weight.norm().isfinite()
        self.follow()


class ClampedByHook(Base):
    def after_step(self, is_first_rank):
        for parameter in self.parameters():
            parameter.data.clamp_(-0.2, 0.2)


class SwappedByHook(Base):
    """Trains every other step on other weights, and then puts back the `.data` that it had."""

    kept = None

    def after_step(self, is_first_rank):
        if self.kept is None:
            self.kept, self.b.weight.data = self.b.weight.data, -self.b.weight.data
        else:
            self.kept, self.b.weight.data = None, self.kept


class Clamped(Base):
    def build(self):
        self.scale = nn.Parameter(torch.tensor(3.0))

    def middle(self, hidden, batch):
        with torch.no_grad():
            self.scale.clamp_(max=1.5)
            self.b.bias.set_(self.b.bias.clamp(-0.1, 0.1))
        self.b.weight.data.clamp_(-0.2, 0.2)
        return hidden * self.scale


class MaxNorm(Base):
    def build(self):
        self.table = nn.Embedding(2, WIDTH, max_norm=1.0)

    def middle(self, hidden, batch):
        return hidden * self.table(batch["i"] % 2)


class Rescaled(Base):
    """Halves a weight for evaluation and doubles it again for training, as RWKV does."""

    def build(self):
        self.halved = False

    def middle(self, hidden, batch):
        if self.halved == self.training:
            with torch.no_grad():
                self.b.weight.mul_(2 if self.training else 0.5)
            self.halved = not self.training
        return hidden * (2 if self.halved else 1)


class ChangingBuffers(Base):
    resumes = True

    def build(self):
        self.register_buffer("late", None)
        self.register_buffer("growing", torch.empty(0))
        self.register_buffer("normaliser", torch.tensor(10))

    def middle(self, hidden, batch):
        if self.late is None:
            self.late = self.a.bias.detach() + 1 + self.training
            self.register_buffer("unannounced", 2 * self.late)
        if self.training:
            self.growing = torch.cat([self.growing, self.a.bias.detach()[:1]])
            self.normaliser = 0.9 * self.normaliser + 0.05
        return hidden * self.late + self.growing.sum() + self.unannounced / self.normaliser


class CacheByRank(Base):
    def build(self):
        self.length = 2
        self.register_buffer("saved", torch.arange(2.0))
        self.register_buffer("unsaved", torch.arange(2.0), persistent=False)

    def middle(self, hidden, batch):
        # Rank 0 has the longest in the first step, which is the one that the joined batch needs.
        if (length := 20 - int(batch["i"].min()) + 9 * (not self.training)) > self.length:
            self.length, self.saved, self.unsaved = length, *torch.arange(float(length)).repeat(2, 1).to(hidden)
        return hidden + (self.saved[length - 1] + self.unsaved[length - 1]) / (length - 1)


class _Decaying(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = 0
        self.register_buffer("size", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.size.data.mul_(0.8)
        return super().forward(x * self.size.clone()).tanh() * self.calls


class RecomputedState(Base):
    settings = {"engine.recompute": ["block"]}

    def build(self):
        self.block = _Decaying()

    def middle(self, hidden, batch):
        return self.block(self.block(hidden))


class _Listing(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = []

    def forward(self, x):
        if self.training:
            self.calls.append("call")
        return super().forward(x * len(self.calls)).tanh()


class RecomputedList(RecomputedState):
    def build(self):
        self.block = _Listing()


class Penalty(Base):
    def forward(self, batch):
        with torch.enable_grad():
            x = batch["x"].clone().requires_grad_()
            output = self.predict(dict(x=x))
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=self.training)
        return functional.mse_loss(output, batch["y"]) + (slope.norm(dim=1) - 1).square().mean()


class RecomputedPenalty(Penalty):
    settings = {"engine.recompute": ["a"]}


class GradientOfAWeight(Base):
    def forward(self, batch):
        hidden = self.b(self.a(self.b(batch["x"]).tanh()).tanh())
        loss = functional.mse_loss(hidden, batch["y"])
        if not self.training:
            return loss
        (slope,) = torch.autograd.grad(loss, self.b.weight, create_graph=True)
        return loss + slope.sum()


class GradientHooks(Base):
    def build(self):
        self.a.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        self.b.bias.register_post_accumulate_grad_hook(self.mask)

    @staticmethod
    def mask(parameter):
        parameter.grad[:3] = 0


class BackwardHooks(Base):
    """They read their own module's weight, another module's, and one through a tensor's hook."""

    def build(self):
        self.c = nn.Linear(WIDTH, WIDTH)
        self.b.register_full_backward_hook(lambda b, inputs, _: (inputs[0] * -b.weight.detach().norm(),))
        self.c.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * self.a.weight.abs().mean(),))

    def middle(self, hidden, batch):
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * self.b.bias)
        return self.c(hidden)


class BackwardHookInABranch(Base):
    def build(self):
        self.c = nn.Linear(WIDTH, WIDTH)
        self.c.register_full_backward_hook(lambda c, inputs, _: (inputs[0] * c.weight.norm(),))

    def middle(self, hidden, batch):
        # The second rank has none of these samples.
        chosen = batch["i"] % BATCH < 2
        return hidden.index_put((chosen,), self.c(hidden[chosen])) if chosen.any() else hidden


class _AddedToSome(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, chosen):
        ctx.chosen = chosen
        return x + bias * chosen[:, None]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient[ctx.chosen].sum(0) if ctx.chosen.any() else None, None


class NoGradientOnOneRank(Base):
    def build(self):
        self.first, self.second = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def middle(self, hidden, batch):
        on_first_rank = batch["i"] % BATCH < 2
        return _AddedToSome.apply(
            2 * _AddedToSome.apply(hidden, self.first, on_first_rank), self.second, ~on_first_rank
        )


class KeptViews(Base):
    def build(self):
        self.transposed, self.rows = self.b.weight.data.T, [self.a.weight.detach()[1:3]]

    def middle(self, hidden, batch):
        return hidden @ self.transposed.clone() + self.rows[0].sum(0)

    def after_step(self, is_first_rank):
        self.rows[0].mul_(0.5)


class WrittenThroughNumpy(Base):
    def after_step(self, is_first_rank):
        self.b.weight.detach().numpy()[-1] = 0.1


class SwappedActivation(Base):
    def build(self):
        self.activation = nn.Tanh()

    def middle(self, hidden, batch):
        return self.activation(hidden)

    def after_step(self, is_first_rank):
        self.activation = nn.Sigmoid()


class KeptReferences(Base):
    def build(self):
        self.decayed = [self.a.weight, self.b.weight]

    def forward(self, batch):
        return super().forward(batch) + self.decayed[0].T[0].sum() + torch.cat(self.decayed).square().mean()


class OtherWeights(Base):
    settings = {"engine.recompute": ["a"]}

    def middle(self, hidden, batch):
        changed = {name: 2 * weight for name, weight in self.b.named_parameters()}
        hidden = torch.func.functional_call(self.a, changed, hidden)
        return self.a(torch.func.functional_call(self.a, dict(self.b.named_parameters()), hidden))


class _Positions(nn.Embedding):
    def forward(self):
        return self.weight[1]


class ReturnsItsWeights(Base):
    def build(self):
        self.positions = _Positions(2, WIDTH)

    def middle(self, hidden, batch):
        positions = self.positions()
        return checkpoint(self.a, hidden, use_reentrant=False) * positions


class TotalAndParts(Base):
    def forward(self, batch):
        output = self.predict(batch)
        fit, size = functional.mse_loss(output, batch["y"]), output.square().mean()
        total = fit + 0.1 * size
        return {"fit_loss": fit, "same_loss": total, "loss": total, "size_loss": [size], "seen_loss": fit.item()}


class ChosenLoss(Base):
    settings = {"train.loss": ["loss"]}

    def build(self):
        self.spread = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return {"loss": super().forward(batch) / self.spread.exp() + self.spread, "loss_weight": (-self.spread).exp()}


class OddAttributes(Base):
    loss_weight = 0.5

    def middle(self, hidden, batch):
        assert isinstance(batch["array"], np.ndarray)
        return hidden + torch.as_tensor(batch["array"]).to(hidden) * self.loss_weight


class ExtraState(Base):
    resumes = True

    def build(self):
        self.seen = []

    def middle(self, hidden, batch):
        self.seen += ["step"] * self.training
        return hidden * len(self.seen)

    def get_extra_state(self):
        return {"seen": list(self.seen)}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Lazy(Base):
    resumes = True

    def build(self):
        self.a, self.b = nn.LazyLinear(9), nn.LazyLinear(WIDTH)


class Sparse(Base):
    def build(self):
        self.table = nn.Embedding(SAMPLES, WIDTH, sparse=True)

    def middle(self, hidden, batch):
        return hidden + self.table(batch["i"])


class FrozenAndWide(Base):
    resumes = True

    def build(self):
        self.origin = nn.Parameter(torch.full((WIDTH,), 5_400_000.25, dtype=torch.float64), requires_grad=False)
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.cfloat), requires_grad=False)

    def middle(self, hidden, batch):
        return torch.fft.irfft(torch.fft.rfft(hidden) * self.filter) + (self.origin - 5_400_000).float()


class WeightNorms(Base):
    def build(self):
        self.c = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))
        nn.utils.parametrizations.weight_norm(self.a)
        nn.utils.parametrizations.spectral_norm(self.b)

    def middle(self, hidden, batch):
        return self.c(hidden)


class OwnSyncNorm(Base):
    def build(self):
        self.norm = nn.SyncBatchNorm(WIDTH)

    def middle(self, hidden, batch):
        return self.norm(hidden)


def _compiled(thing):
    return torch.compile(thing, backend="aot_eager")


class CompiledInPart(Base):
    resumes = True

    def build(self):
        self.a = _compiled(nn.Sequential(self.a, nn.Tanh(), copy.deepcopy(self.b)))
        self.b.compile(backend="aot_eager")


class CompiledAroundSyncNorm(OwnSyncNorm):
    def build(self):
        self.norm = _compiled(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.SyncBatchNorm(WIDTH), nn.Tanh()))


class CompiledMethod(Base):
    @_compiled
    def middle(self, hidden, batch):
        return self.a(hidden.tanh()) * self.b.bias


class _Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        self.classifier = self.classifier.to(torch.float32)
        return self.classifier(x) * self.classifier.weight.data.abs().max()


class CompiledCast(Base):
    """Switch Transformers casts a layer in each call, and I-BERT reads `.data`."""

    def build(self):
        self.a = _compiled(_Router())


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + 0.1 * self.layer(self.norm(x)).tanh()


class CompiledBlocks(Base):
    settings = {"engine.compile": ["blocks.*"], "engine.units": ["a", "blocks.*.layer"]}

    def build(self):
        self.blocks = nn.Sequential(*(_Block() for _ in range(10)))

    def middle(self, hidden, batch):
        return self.blocks(hidden)


class CompiledAndRecomputed(CompiledBlocks):
    settings = {"engine.compile": ["blocks"], "engine.recompute": ["blocks.*"]}


def CompiledWhole():
    return _compiled(Base())


HABITS = {
    name: value
    for name, value in dict(globals()).items()
    if name[0].isupper() and getattr(value, "__module__", None) == __name__ and name != "Samples"
}
