import pytest
import torch
from torch import nn

from tests.engine.models import Large
from tests.project import assert_same_weights, one_message
from zerotrain.config.schema import EngineConfig
from zerotrain.engine.backends.support import BACKENDS
from zerotrain.engine.gating.gates import Gate, Lend
from zerotrain.engine.gating.saved_weights import Opening
from zerotrain.engine.gating.sharded_init import ShardedInit
from zerotrain.engine.gating.units import choose_units, group_parameters
from zerotrain.recipes.gpt import GPT
from zerotrain.runtime.mesh.mesh import Mesh


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_built_in_pieces_has_the_plain_first_weights(project, backend):
    project.configure(
        {"model": dict(type="tests.engine.models:Large"), "optimizer.lr": 0.0, "engine.bucket_size": "12MiB"}
    )
    project.train("--backend", backend, "--zero", 3, "--nproc", 3, "--steps", 1)
    torch.manual_seed(0)
    assert_same_weights(project.weights(), Large().state_dict())


@pytest.mark.parametrize("initialise", [nn.init.normal_, lambda weight: weight.data.zero_()])
def test_building_in_pieces_keeps_few_parameters_whole(initialise):
    with ShardedInit(Mesh()):
        weights = [nn.Parameter(torch.empty(1024, 1024)) for _ in range(30)]
        for weight in weights:
            initialise(weight)
    assert sum(weight.untyped_storage().nbytes() for weight in weights) <= 48 * 2**20


@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_keeps_no_gathered_weight_and_no_half_copy(autocast):
    """It must read the parameter again in the backward pass, so a change in between shows in the gradient."""
    parameter, x = nn.Parameter(torch.ones(3, 2)), torch.ones(1, 2, requires_grad=True)
    (weight,) = Lend.apply(Gate("unit", {"weight": parameter}), parameter)
    opening = Opening(weight.grad_fn, [parameter], lambda _: None)
    with opening.saving_by_reference(), torch.autocast("cpu", enabled=autocast):
        loss = nn.functional.linear(x, weight if autocast else weight[1:]).sum()
    parameter.data = torch.arange(6.0).view(3, 2)
    loss.backward()
    assert x.grad.tolist() == [[0 + 2 + 4, autocast + 3 + 5]]


def test_blocks_are_the_units_of_a_deep_transformer_and_tied_weights_stay_outside():
    with torch.device("meta"):
        model = GPT(layers=24, width=1024, heads=16, vocabulary=8000)
    groups = group_parameters(model, choose_units(model, EngineConfig(), []))
    assert list(groups)[1:] == [f"blocks.{i}" for i in range(24)] and "tokens.weight" in groups[""]


@pytest.mark.parametrize("experts", [32, 64, 512])
@pytest.mark.parametrize("recomputed", [[], ["3"]])
def test_small_experts_are_packed_into_units(experts, recomputed):
    with torch.device("meta"):
        model = nn.Sequential(
            *(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(experts))) for _ in range(24))
        )
        model.insert(0, nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(8 * experts)))
    groups = group_parameters(model, choose_units(model, EngineConfig(), recomputed))
    shares = {unit: len(names) / (32 * experts) for unit, names in groups.items()}
    assert shares.pop("") < 0.1 and max(shares.values()) <= 1 / 16 and len(shares) < 100


@pytest.mark.parametrize(
    ("habit", "settings", "words"),
    [
        ("reentrant", {"engine.zero": 3}, ["use_reentrant=False"]),
        ("borrows", {"engine.zero": 3}, ["head is recomputed", "engine.units=[]"]),
        ("late_branch", {"engine.sync_bn": True}, ["ranks reached norm at different times"]),
        ("in_place", {"engine.recompute": ["in_place"]}, ["an input of in_place is changed in place"]),
        ("no_loss", {}, ['a dict with a "loss" key', "output"]),
    ],
)
def test_what_would_be_wrong_is_stopped_with_the_way_out(project, habit, settings, words):
    project.configure({"model": dict(type="tests.engine.models:Misfit", habit=habit), "data.shuffle": False} | settings)
    one_message(project.train("--nproc", 2, ok=False), *words)
