import re

import pytest

from tests.launch import REPO
from zerotrain.engines.support import BACKENDS


def test_amsgrad_can_begin_with_a_resume(project):
    """Under "auto", Gemini's runs in format 1 went without it."""
    project.configure({"engine.backend": "colossalai", "engine.zero": 3})
    project.train()
    project.configure({"optimizer.amsgrad": "auto"})
    project.train("--resume", "--steps", 5)
    assert "max_exp_avg_sq" in (project.checkpoint(5) / "manifest.json").read_text()


def test_options_reach_the_engine(project):
    project.configure({"engine.options": {"deepspeed": {"log_level": "info"}}})
    project.train("--backend", "deepspeed", "--zero", 2)
    assert "[INFO]" in (project.run / "logs" / "rank0.log").read_text()
    project.configure({"engine.options": {"deepspeed": {"zero_optimization": {"round_robin": True}}}})
    assert "round_robin" in project.train("--backend", "deepspeed", into="other", ok=False).stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_code_outside_the_engines_tests_an_engines_name(backend):
    comparison = re.compile(rf'backend\s*(==|!=|in)\s*\(?"{backend}"')
    sources = [path for path in (REPO / "zerotrain").rglob("*.py") if "engines" not in path.parts]
    assert sources and not [path.name for path in sources if comparison.search(path.read_text())]
