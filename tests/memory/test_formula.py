import pytest

from zerotrain.config.schema import EngineConfig, OptimizerConfig
from zerotrain.memory.formula import ModelState, model_state_bytes


@pytest.mark.parametrize(("zero", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_zero_papers_figures(zero, gigabytes):
    engine = EngineConfig(zero=zero, precision="fp16", half_weights=True)
    assert round(model_state_bytes(7_500_000_000, 64, engine, OptimizerConfig()).total / 1e9, 1) == gigabytes


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [(dict(), 200), (dict(amsgrad=True), 300), (dict(type="sgd"), 0), (dict(type="sgd", momentum=0.9), 100)],
)
def test_fp32_state_follows_the_optimizer(optimizer, state):
    assert model_state_bytes(100, 4, EngineConfig(zero=2), OptimizerConfig(**optimizer)) == ModelState(400, 100, state)
