"""The parts of the update that need no ranks. tests/contract compares its results with the plain loop's."""

import itertools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.config.checking import check_section
from zerotrain.config.schema.optimizer import OptimizerConfig
from zerotrain.engine.backends.patching import patch, patched
from zerotrain.engine.optim.groups import make_groups
from zerotrain.engine.optim.sizes import deal, state_cost
from zerotrain.errors import InputError
from zerotrain.runtime.mesh.reshard import _overlaps
from zerotrain.tensors.chunks import batches

CLASSES = [
    cls
    for cls in vars(torch.optim).values()
    if isinstance(cls, type) and cls.__name__ not in ("Optimizer", "LBFGS", "SparseAdam")
]
NUMELS = st.lists(st.integers(1, 1000), max_size=30).map(lambda numels: {str(i): n for i, n in enumerate(numels)})


class Estimating(torch.optim.SGD):
    """As D-Adaptation does, it sums over all weights for a step size that it takes up only much later."""

    def step(self, closure=None):
        (group,) = self.param_groups
        group["sum"] = group.get("sum", 0.0) + sum(float(weight.grad.abs().sum()) for weight in group["params"])
        super().step()


class Hoarding(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["helper"] = object()
        super().step()


class Wrapping(torch.optim.SGD):
    def state_dict(self):
        return {"inner": super().state_dict()}


class Typed(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.param_groups[0]["dtype"] = torch.float64


def groups_of(cls):
    config = check_section(OptimizerConfig, dict(type=f"{cls.__module__}:{cls.__name__}"), "optimizer")
    return make_groups(config, ["weight"], {"weight": "weight"})


def trained(cls, cut):
    """A matrix after three steps, and its optimizer's state. `cut` says which tensors the optimizer is given."""
    random = torch.Generator().manual_seed(0)
    whole = torch.randn(6, 10, generator=random)
    optimizer = cls(parts := cut(whole))
    for _ in range(3):
        for part, gradient in zip(parts, cut(torch.randn(6, 10, generator=random)), strict=True):
            part.grad = gradient
        optimizer.step()
    return whole, optimizer.state[parts[0]]


@pytest.mark.parametrize("cls", CLASSES)
def test_a_class_works_on_pieces_exactly_if_cutting_a_weight_changes_nothing(cls):
    whole, cut = (trained(cls, cut)[0] for cut in (lambda x: [x], lambda x: list(x.split([1, 5]))))
    (group,) = groups_of(cls)
    assert group.elementwise == torch.allclose(whole, cut, rtol=0, atol=1e-6)


@pytest.mark.parametrize("cls", CLASSES)
def test_the_size_of_the_state_is_learnt_from_a_small_tensor(cls):
    state, cost = trained(cls, lambda x: [x])[1], state_cost(groups_of(cls), {"weight": (6, 10)}, ranks=1)
    held = sum(cost.in_pieces.values()) + cost.dealt
    assert held == sum(value.nbytes for value in state.values() if torch.is_tensor(value) and value.dim())


@pytest.mark.parametrize(
    ("cls", "words"),
    [
        (Estimating, "needs all parameters at once"),
        (Hoarding, "keeps .*helper.* in a form that no checkpoint can hold"),
        (Wrapping, "gives a state_dict without"),
    ],
)
def test_what_would_go_wrong_later_is_refused_at_the_start(cls, words):
    with pytest.raises(InputError, match=f"{cls.__name__} {words}"):
        state_cost(groups_of(cls), {"weight": (6, 10)}, ranks=2)


def test_a_setting_need_not_be_one_that_a_checkpoint_can_hold():
    assert state_cost(groups_of(Typed), {"weight": (6, 10)}, ranks=2).largest_dealt == 60


@given(NUMELS, st.integers(1, 8))
def test_dealt_loads_differ_by_one_tensor_at_most(numels, ranks):
    owners = deal(numels, [0] * ranks)
    loads = [sum(numel for name, numel in numels.items() if owners[name] == rank) for rank in range(ranks)]
    assert sum(loads) == sum(numels.values()) and max(loads) - min(loads) <= max(numels.values(), default=0)


@given(NUMELS, st.integers(1, 2000))
def test_batches_keep_the_order_and_the_limit(numels, limit):
    found = list(batches(numels.items(), limit))
    assert list(itertools.chain(*found)) == list(numels)
    assert all(len(batch) == 1 or 0 < sum(map(numels.get, batch)) <= limit for batch in found)


@given(st.integers(1, 5), st.data())
def test_each_wanted_number_arrives_once_and_both_ends_agree(ranks, data):
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, 20), min_size=ranks - 1, max_size=ranks - 1))), 20]
    have = data.draw(st.permutations(list(itertools.pairwise(cuts))) | st.just([(0, 20)] * ranks))
    want = [sorted(data.draw(st.tuples(st.integers(0, 20), st.integers(0, 20)))) for _ in range(ranks)]
    seen = [list(_overlaps(have, want, rank)) for rank in range(ranks)]
    for rank, moves in enumerate(seen):
        assert all(move in seen[move[0]] and move in seen[move[1]] for move in moves)
        assert all(have[giver][0] <= low and high <= have[giver][1] for giver, _, low, high in moves)
        arrived = [i for _, taker, low, high in moves if taker == rank for i in range(low, high)]
        assert sorted(arrived) == list(range(*want[rank]))


def test_a_patch_of_a_name_that_is_gone_fails():
    engine = types.SimpleNamespace(check="theirs")
    with patched(engine, "check", "ours"):
        assert engine.check == "ours"
    assert engine.check == "theirs"
    with pytest.raises(RuntimeError, match="has no check_overflow"):
        patch(engine, "check_overflow", "ours")
