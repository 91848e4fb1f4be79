"""The loss of one step on one rank: its micro-batches' terms, whose weights are settled after the last of them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from zerotrain.engine.model.losses import Losses, Weighted
from zerotrain.engine.weighting import pooling
from zerotrain.engine.weighting.outside_loss import OutsideLoss
from zerotrain.engine.weighting.shares import Share
from zerotrain.engine.weighting.terms import Basis, Term, terms_of
from zerotrain.runtime import devices, seeds
from zerotrain.runtime.mesh.mesh import RankGroup
from zerotrain.tensors.batches import map_tensors, to_host_at_once
from zerotrain.tensors.means import Mean
from zerotrain.torch_internals import version_of

_WAY_OUT = (
    "Return each such mean as zerotrain.global_mean(total, count), or say with a loss_weight method what the loss is a "
    "mean over. One rank with engine.accumulate=1 needs neither."
)


class StepLoss:
    """A micro-batch's backward pass comes before the later ones' counts are known. So it goes by `guess`.

    That is the shares, or the totals of an earlier round over the same micro-batches. A round that is only "counting"
    makes no gradients. If a guess proves wrong, the step must be repeated with the `totals`.
    """

    def __init__(
        self, world: RankGroup, accumulate: int, guess: pooling.Totals | Literal["shares", "counting"]
    ) -> None:
        self._world = world
        self.accumulate = accumulate
        self.guess = guess
        self.parts = accumulate * world.size
        self.is_split = self.parts > 1
        self.totals: pooling.Totals = {}
        self.shares_were_right = True
        # Whether the user's loop has computed the losses.
        self.is_outside = False
        # What is wrong, and the way out.
        self.problem: tuple[str, str] | None = None
        # An entry that is optimised together with one called "loss".
        self.summed_with_loss: str | None = None
        # For each micro-batch so far.
        self.losses: list[Losses] = []
        self.values: list[list[Tensor]] = []
        self._bases: list[list[Basis]] = []
        # The latest micro-batch's terms that train: their places, and the factors that `weigh` fills in.
        self._factors: dict[int, Tensor] = {}

    @property
    def is_complete(self) -> bool:
        """Losses that were computed outside the model may go on beyond this, as their gradients may in plain torch."""
        return bool(self.losses) and len(self.losses) % self.accumulate == 0

    @property
    def is_next_the_last(self) -> bool:
        return (len(self.losses) + 1) % self.accumulate == 0

    @property
    def must_be_repeated(self) -> bool:
        if isinstance(self.guess, dict) or self.is_outside:
            return False
        return self.guess == "counting" or not self.shares_were_right

    def following(self) -> "StepLoss":
        """The next step's. Where the shares were wrong they will be again, and gradients made by them are wasted."""
        return StepLoss(self._world, self.accumulate, "shares" if self.shares_were_right else "counting")

    def repeated(self) -> "StepLoss":
        """This step's second round, which knows the totals."""
        return StepLoss(self._world, self.accumulate, self.totals)

    def add(self, losses: Losses, means: Sequence[Mean], share: Share) -> Tensor:
        """The tensor for this micro-batch's backward pass. It has its right gradient once `weigh` has been called."""
        terms = terms_of(losses, means, share, self.parts)
        self.losses.append(losses.detached())
        self.values.append([term.value.detach() for term in terms])
        self._bases.append([term.basis for term in terms])
        self._factors = {}
        loss = torch.zeros((), device=devices.current())
        for i, term in enumerate(terms):
            if self._trains(term):
                self._factors[i] = torch.ones_like(loss)
                loss = loss + term.value * self._factors[i]
        return loss

    def add_outside(self, loss: OutsideLoss) -> None:
        """A micro-batch whose loss has been weighted by itself, and so is never repeated."""
        self.is_outside = True
        self.losses.append(Losses(loss.amount, {}))
        self.values.append([loss.amount])
        self._bases.append([Basis("loss", is_optimised=True, has_gradient=True, weight=1.0)])
        self.problem = self.problem or loss.problem

    def weigh(self, loss_scale: float, depends_on_split: object) -> None:
        """After each forward pass, when no rank needs another's weights any more. All ranks must call this."""
        if self.is_complete:
            self._pool(depends_on_split)
        elif isinstance(self.guess, dict):
            self._bases = _on_host(self._bases)
        totals = self.totals if self.is_complete else self.guess
        for i, factor in self._factors.items():
            basis = self._bases[-1][i]
            weight = pooling.weight_of(basis, totals) if isinstance(totals, dict) else basis.weight
            # The engines average over the ranks. Autograd has saved the factor, and must not see this write.
            factor.data.fill_(weight * self._world.size * loss_scale)

    def weighted(self, losses: list[Losses], values: list[list[Tensor]]) -> list[Losses]:
        """Host copies of `self.losses`, with what each entry adds to the step's, given host copies of `self.values`."""
        results = []
        for part, bases, numbers in zip(losses, self._bases, values, strict=True):
            entries: dict[str, Weighted] = {}
            for basis, number in zip(bases, numbers, strict=True):
                # A mean over nothing may well be NaN.
                weight = pooling.weight_of(basis, self.totals)
                if weight:
                    earlier = entries.get(basis.entry, Weighted(0.0, weight))
                    share = None if basis.key in self.totals else earlier.share
                    entries[basis.entry] = Weighted(earlier.amount + float(number) * weight, share)
            results.append(dataclasses.replace(part, weighted=entries))
        return results

    def _trains(self, term: Term) -> bool:
        basis = term.basis
        return self.guess != "counting" and basis.is_optimised and bool(basis.weight or basis.place)

    def _pool(self, depends_on_split: object) -> None:
        self._bases = _on_host(self._bases)
        own_remark = str(depends_on_split) if depends_on_split else None
        by_rank = self._world.all_gather_alike((self._bases, own_remark))
        parts = [part for of_rank, _ in by_rank for part in of_rank]
        self.summed_with_loss = next(filter(None, map(_summed_with_loss, parts)), None)
        if not self.is_split:
            return
        self.totals = pooling.totals_of(parts)
        early = [basis for of_rank, _ in by_rank for part in of_rank[:-1] for basis in part if basis.is_optimised]
        self.shares_were_right = all(math.isclose(pooling.weight_of(b, self.totals), b.weight) for b in early)
        if remark := next((remark for _, remark in by_rank if remark), None):
            self.problem = remark, "One rank with engine.accumulate=1 gives the result of the joined batch."
        elif problem := next(pooling.problems(parts, self.totals), None):
            self.problem = f"The loss depends on how the batch is split: {problem}", _WAY_OUT
        elif isinstance(self.guess, dict) and not pooling.agree(self.guess, self.totals):
            self.problem = (
                "The loss's counts came out differently when the step's micro-batches ran a second time.",
                "Draw random numbers from the global generators, or set engine.accumulate=1.",
            )


def _summed_with_loss(part: pooling.Part) -> str | None:
    names = [basis.entry for basis in part if basis.is_optimised and basis.has_gradient]
    return next((name for name in names if name != "loss" and "loss" in names), None)


def _on_host(parts: list[list[Basis]]) -> list[list[Basis]]:
    """With plain numbers for the counts. If any is on a GPU, this waits for it."""
    numbers = [basis.counted for part in parts for basis in part]
    numbers += [found.value for part in parts for basis in part for found in basis.findings]
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    fetched = dict(zip(map(id, tensors), map(float, to_host_at_once(tensors)), strict=True))

    def plain(basis: Basis) -> Basis:
        findings = [found._replace(value=fetched.get(id(found.value), found.value)) for found in basis.findings]
        return basis._replace(counted=fetched.get(id(basis.counted), basis.counted), findings=tuple(findings))

    return [list(map(plain, part)) for part in parts]


class KeptBatch:
    """A micro-batch as it was given, and the random generators as they then were."""

    def __init__(self, batch: Any, share: Share) -> None:
        self.share = share
        self.rewind_generators = seeds.remember()
        self._versions: list[tuple[torch.Tensor, int]] = []
        self.batch = map_tensors(batch, self._note)

    def has_changed(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions)

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_inference():
            self._versions.append((tensor, version_of(tensor)))
        return tensor
