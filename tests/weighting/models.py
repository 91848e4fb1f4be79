"""Losses as users write them, over samples that have unequal numbers of targets."""

import torch
from torch import nn
from torch.nn import functional as F

from zerotrain import global_mean
from zerotrain.logits import Targets, linear_cross_entropy

BATCH, PLACES, WIDTH = 12, 8, 4
# Each sample's number of targets, for three steps. The first has parts with none, and in the last all are alike.
TARGETS = [5, 1, 8, 2, 0, 3, 0, 0, 0, 0, 0, 0, *(1, 2, 3, 4, 5, 6, 7, 8, 1, 1, 2, 1), *[3] * BATCH]
STEPS = len(TARGETS) // BATCH


class Samples(list):
    def __init__(self, first=0):
        random = torch.Generator().manual_seed(1)
        for count in TARGETS[first:] + TARGETS[:first]:
            classes = torch.randint(3, (PLACES,), generator=random)
            has_target = torch.arange(PLACES) < count
            x = torch.randn(PLACES, WIDTH, generator=random)
            self.append(dict(x=x, y=classes.masked_fill(~has_target, -100), mask=has_target))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(WIDTH, 16)
        self.head = nn.Linear(16, 3)
        self.build()

    def build(self):
        pass

    def middle(self, hidden):
        return hidden

    def forward(self, batch):
        logits = self.head(self.middle(self.body(batch["x"])).tanh())
        return self.loss(logits, batch["y"], batch["mask"])

    def loss(self, logits, y, mask):
        return logits.square().mean()


def focal(logits, mask):
    return ((logits[..., 0].sigmoid() - mask.float()) ** 2).sum()


def cross_entropy(logits, y, **settings):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **settings)


def sparse_box(logits, mask):
    return global_mean(logits[mask][:, 1].abs().sum(), mask[:, 2:].sum())


class SeveralCounts(Base):
    def loss(self, logits, y, mask):
        return dict(
            focal_loss=global_mean(focal(logits, mask), mask.sum()),
            box_loss=2 * sparse_box(logits, mask),
            size_loss=logits.square().mean(),
            accuracy=100 * global_mean((logits.argmax(-1) == y).sum(), int(mask.sum())),
        )


class OneTotal(Base):
    def loss(self, logits, y, mask):
        box = sparse_box(logits, mask) if mask.any() else global_mean(0, 0)
        total = global_mean(focal(logits, mask), mask.sum())
        total += box / 2 + logits.square().mean()
        seen_loss = global_mean(logits.detach()[mask].sum(), mask.sum())
        return dict(loss=total, box=box.detach(), seen_loss=seen_loss)


class LeftOutWhenEmpty(Base):
    def loss(self, logits, y, mask):
        losses = dict(focal_loss=global_mean(focal(logits, mask), mask.sum()))
        return losses | dict(box_loss=sparse_box(logits, mask)) if mask.any() else losses


class LearntFactors(Base):
    def build(self):
        self.log_variances = nn.Parameter(torch.tensor([0.3, -0.2]))

    def loss(self, logits, y, mask):
        means = torch.stack([global_mean(focal(logits, mask), mask.sum()), sparse_box(logits, mask)])
        return (means * (-self.log_variances).exp() + self.log_variances).sum()


class CountsByItsOutput(Base):
    def loss(self, logits, y, mask):
        chosen = logits[..., 0] > logits[..., 1]
        return global_mean(logits[chosen].square().sum(), chosen.sum())


class Compiled(OneTotal):
    def build(self):
        self.compile(backend="aot_eager")


class RecomputedLoss(Base):
    class Loss(nn.Linear):
        def forward(self, logits, y, mask):
            logits = super().forward(logits)
            return dict(class_loss=cross_entropy(logits, y), box_loss=2 * sparse_box(logits, mask))

    settings = {"engine.recompute": ["last"]}  # noqa: RUF012

    def build(self):
        self.last = self.Loss(3, 3)

    def loss(self, logits, y, mask):
        return self.last(logits, y, mask)


class FocalWithLossWeight(Base):
    def loss_weight(self, batch):
        return int(batch["mask"].sum())

    def loss(self, logits, y, mask):
        return 2 * focal(logits, mask) / mask.sum().clamp(min=1)


class MeanWithLossWeight(FocalWithLossWeight):
    def loss(self, logits, y, mask):
        return (logits[..., 0].square() * mask).sum() / mask.sum()


class CrossEntropy(Base):
    def loss(self, logits, y, mask):
        return cross_entropy(logits, y)


class TwoHeads(Base):
    def loss(self, logits, y, mask):
        return F.cross_entropy(logits.transpose(1, 2), y) + 0.4 * F.cross_entropy(logits.flip(-1).transpose(1, 2), y)


class WeightedClasses(Base):
    def loss(self, logits, y, mask):
        return cross_entropy(logits, y, weight=torch.tensor([1.0, 4.0, 0.3]), label_smoothing=0.1)


class CompiledCrossEntropy(Base):
    def build(self):
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 4.0, 0.3]))
        self.compile(backend="aot_eager")

    def loss(self, logits, y, mask):
        return self.criterion(logits.flatten(0, 1), y.flatten()) + 0.4 * self.criterion(logits.transpose(1, 2) * 2, y)


class ChunkedLogits(Base):
    def build(self):
        self.words = nn.Linear(3, 1100)

    def loss(self, logits, y, mask):
        return linear_cross_entropy(logits.flatten(0, 1), self.words.weight, self.words.bias, Targets(y.flatten()))


class MaskedMeans(Base):
    def loss(self, logits, y, mask):
        box = F.smooth_l1_loss(logits[mask], logits[mask].detach() + 1) if mask.any() else logits.sum() * 0
        return dict(box_loss=box, late_loss=logits[:, 2:][mask[:, 2:]].square().mean(), all_loss=logits.abs().mean())


class MeanOfSamples(Base):
    def loss(self, logits, y, mask):
        return torch.stack(
            [F.cross_entropy(row[: 1 + n], t.clamp(min=0)[: 1 + n]) for row, t, n in self.rows(logits, y)]
        ).mean()

    def rows(self, logits, y):
        return zip(logits, y, (y >= 0).sum(1).tolist(), strict=True)

    def loss_weight(self, batch):
        """Two samples look like two heads, so with so few it must be said."""
        return len(batch["x"]) if len(batch["x"]) == 2 else {}


class SometimesMore(Base):
    """Only some parts have a term that shows no count."""

    def loss(self, logits, y, mask):
        loss = logits.square().mean()
        return loss + (logits[0, 0, 0] - logits[0, 0, 0]).square() if mask[0].any() else loss


class FusedNorm(nn.BatchNorm1d):
    """As timm's BatchNormAct2d is written."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps).sin()


class Norms(Base):
    needs_one_micro_batch = True

    def build(self):
        self.norms = nn.Sequential(nn.BatchNorm1d(PLACES), nn.Tanh(), FusedNorm(PLACES))

    def middle(self, hidden):
        return self.norms(hidden)


class Stateful(CrossEntropy):
    """It counts its calls, which a repeated step must not show."""

    def build(self):
        self.calls = 0

    def middle(self, hidden):
        self.calls += self.training
        return hidden


EXACT = [SeveralCounts, OneTotal, LeftOutWhenEmpty, LearntFactors, CountsByItsOutput, Compiled, RecomputedLoss]
EXACT += [FocalWithLossWeight, CrossEntropy, TwoHeads, WeightedClasses, ChunkedLogits, MaskedMeans, MeanOfSamples]
EXACT += [CompiledCrossEntropy, SometimesMore, MeanWithLossWeight, Norms, Stateful]


class OwnDivisor(Base):
    says = '"loss" has a term that is divided by', "global_mean", '"split_loss"'

    def loss(self, logits, y, mask):
        return focal(logits, mask) / mask.sum().clamp(min=1)


class MeansOverDifferentThings(Base):
    says = '"loss" adds up means over different things', "global_mean"

    def loss(self, logits, y, mask):
        return cross_entropy(logits, y) + logits.square().mean()


class Dice(Base):
    says = ('"loss" has a term that is divided by',)

    def loss(self, logits, y, mask):
        found = logits[..., 0].sigmoid()
        return 1 - 2 * (found * mask).sum() / (found.sum() + mask.sum())


class RootOfAMean(Base):
    says = ('"loss" applies sqrt',)

    def loss(self, logits, y, mask):
        return logits.square().mean().sqrt()


class Summed(Base):
    says = '"loss" is a sum', "loss_weight returns None"

    def loss(self, logits, y, mask):
        return cross_entropy(logits, y, reduction="sum")


class RatioOfGlobalMeans(Base):
    says = ('"loss" is not linear in its global_mean',)

    def loss(self, logits, y, mask):
        return sparse_box(logits, mask) / global_mean(focal(logits, mask), mask.sum())


class SometimesFewerMeans(Base):
    says = ('"loss" holds 1 global means in one part of the batch and 2 in another',)

    def loss(self, logits, y, mask):
        return (sparse_box(logits, mask) if mask.any() else 0) + global_mean(focal(logits, mask), mask.sum())


class CountedWithEpsilon(FocalWithLossWeight):
    says = "loss_weight is 0 for a part of the batch", "global_mean"

    def loss(self, logits, y, mask):
        return focal(logits, mask) / (mask.sum() + 1e-6)


class Contrastive(Base):
    depends_on_split = "Each sample is compared with the others."
    says = depends_on_split, '"split_loss"'


class LoggedBesideTheLoss(Base):
    says = '"loss", and beside it "size_loss"', 'train.loss=["loss"]'

    def loss(self, logits, y, mask):
        return dict(loss=logits.square().mean(), size_loss=logits.abs().mean())


class Observer(Base):
    says = "The buffer quantise.", '"split_state"'

    def build(self):
        self.quantise = torch.ao.quantization.FakeQuantize()

    def middle(self, hidden):
        return self.quantise(hidden)


REFUSED = [OwnDivisor, MeansOverDifferentThings, Dice, RootOfAMean, Summed, RatioOfGlobalMeans, SometimesFewerMeans]
REFUSED += [CountedWithEpsilon, Contrastive, LoggedBesideTheLoss, Observer]
MODELS = {model.__name__: model for model in EXACT + REFUSED}
