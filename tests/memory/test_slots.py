"""The planner's count of each kind of slot, against what torch's own optimizers keep after a step."""

import pytest
import torch

from tests.memory.models import Stack, Tied, values
from zerotrain.config.read.resolving import check_config, with_engine
from zerotrain.errors import InputError
from zerotrain.memory.formula import model_state
from zerotrain.memory.frozen import frozen_weights
from zerotrain.memory.parameters import Parameters
from zerotrain.memory.slots import Slots

MUON = dict(match=["*.weight"], optimizer=dict(type="torch.optim:Muon"))
WEIGHTS = sum(parameter.numel() for parameter in Stack().parameters())
# Eight matrices of one size, so four ranks can have the same.
MATRICES = 8 * 32 * 256


def state_of(ranks=1, zero=0, model=None, **sections):
    model = model or Stack()
    config = with_engine(check_config(values() | dict(model=model) | sections), zero=zero)
    types = {name: parameter.dtype for name, parameter in model.named_parameters()}
    parameters = Parameters.of(model, frozen_weights(model, types, config.engine))
    return model_state(Slots.of(config, parameters, ranks), config.engine)


def kept_by(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values() if value.dim())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("NAdam", {}), ("RMSprop", dict(centered=True, momentum=0.9)), ("Adagrad", {}), ("Adafactor", {}), ("SGD", {})],
)
def test_any_class_is_counted_by_what_it_keeps(name, arguments):
    planned = state_of(optimizer=dict(type=f"torch.optim:{name}", **arguments)).optimizer
    assert planned == kept_by(getattr(torch.optim, name)(Stack().parameters(), **arguments))


def test_a_built_optimizer_is_counted_group_by_group_and_left_alone():
    model = Stack()
    groups = [dict(params=model.blocks[0].parameters()), dict(params=model.blocks[1:3].parameters(), momentum=0.9)]
    built = torch.optim.SGD(groups)
    planned = state_of(model=model, optimizer=built).optimizer
    assert not built.state and planned == kept_by(built) > 0


def test_a_group_may_name_a_tied_weight_by_its_second_name():
    model = Tied()
    sgd = dict(match=["blocks.1.0.weight"], optimizer=dict(type="sgd"))
    saved = state_of(model=model).optimizer - state_of(model=model, optimizer=dict(groups=[sgd])).optimizer
    assert saved == 8 * 32 * 256


@pytest.mark.parametrize(("zero", "sharers"), [(0, 1), (1, 4), (3, 4)])
def test_pieces_are_sharded_from_stage_1_and_the_rest_always(zero, sharers):
    sparsity = dict(match=["*.weight"], density=0.5)
    state = state_of(4, zero, optimizer=dict(groups=[MUON]), ema=dict(decay=0.9), sparsity=sparsity)
    assert state.optimizer == 4 * MATRICES // 4 + 8 * (WEIGHTS - MATRICES) // sharers
    assert (state.masks, state.average) == (MATRICES // sharers, 4 * WEIGHTS // 4)


def test_the_fullest_rank_counts_where_whole_tensors_do_not_divide():
    assert state_of(3, 1, optimizer=dict(type="sgd", groups=[MUON])).optimizer == 4 * MATRICES * 3 // 8


def test_a_frozen_weight_has_no_slot():
    model = Stack()
    model.blocks[:2].requires_grad_(False)
    half = state_of(model=model, ema={})
    whole = state_of(ema={})
    assert (half.weights, 2 * half.optimizer, 2 * half.average) == (whole.weights, whole.optimizer, 4 * WEIGHTS)


def test_an_optimizer_that_cannot_train_the_model_is_not_planned():
    with pytest.raises(InputError, match=r"Muon fails .* blocks\.0\.0\.bias"):
        state_of(optimizer=dict(type="torch.optim:Muon"))
