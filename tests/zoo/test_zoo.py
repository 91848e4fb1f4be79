"""Other people's models train as they do in plain torch, or are refused by name."""

import itertools
import math
import sys

import pytest

from tests.launch import run
from tests.zoo.catalogue import CATALOGUE, LISTED
from tests.zoo.outcomes import STAGES
from zerotrain.engine.backends.support import BACKENDS

# Each is (name, stage), and holds on every backend. Reformer runs backward passes inside the backward pass.
REFUSED = {("reformer", 2), ("reformer", 3)}
IN_CI = {
    *("deberta_v2", "gpt2", "switch", "mamba", "wav2vec2", "yolos"),
    *("vit_relpos", "convnext_v2", "sequencer"),
    *("vit_b", "swin_t", "lraspp"),
}


def trials(backend, name):
    architecture = CATALOGUE[name]
    label = f"{backend}-{architecture.library}-{architecture.family}-{name}"
    marks = [pytest.mark.ci] * (name in IN_CI)
    return [pytest.param(backend, name, zero, id=f"{label}-zero{zero}", marks=marks) for zero in STAGES]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("backend", "name", "zero"), [trial for pair in itertools.product(BACKENDS, CATALOGUE) for trial in trials(*pair)]
)
def test_trains_as_in_plain_torch(outcome, name, zero):
    expected = "refused" if (name, zero) in REFUSED else "same"
    if outcome.kind != expected:
        pytest.fail(f"{outcome.kind}, not {expected}: {outcome.summary}\n{outcome.details}", pytrace=False)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("backend", "name", "zero"), list(itertools.product(BACKENDS, ["planted_gradient"], STAGES)))
def test_a_slightly_steep_gradient_on_one_rank_is_wrong(outcome):
    assert outcome.kind == "wrong"
    assert "net.2.weight is off by" in outcome.details
    assert "the loss of step 1" not in outcome.details


@pytest.mark.slow
@pytest.mark.ci
def test_each_failure_is_told_apart_and_loses_no_other_result(launch):
    kinds = dict(refusal="refused", nameless="crashed", death="crashed", hang="hung", nothing="same")
    outcome = launch("torch", *(f"planted_{fault}" for fault in kinds), "--patience=10")
    for zero in STAGES:
        assert {fault: outcome("torch", f"planted_{fault}", zero).kind for fault in kinds} == kinds
        assert "planted.py" in outcome("torch", "planted_hang", zero).details


def test_the_catalogue_is_wide_and_ci_has_a_tenth_of_it():
    families = {"encoder", "decoder", "experts", "state_space", "speech", "detection", "segmentation"}
    assert len(CATALOGUE) == len(LISTED) >= 100
    assert len(IN_CI) == math.ceil(len(CATALOGUE) / 10)
    for names in (CATALOGUE, IN_CI):
        assert {CATALOGUE[name].family for name in names} >= families
        assert {CATALOGUE[name].library for name in names} == {"transformers", "timm", "torchvision"}


def test_listing_the_zoo_imports_none_of_its_libraries():
    code = "import sys, tests.zoo.conftest, tests.zoo.test_zoo; print(*sys.modules)"
    assert not {"transformers", "timm", "torchvision"} & set(run(sys.executable, "-c", code).stdout.split())
