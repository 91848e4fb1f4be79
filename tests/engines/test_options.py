import re

import pytest

from tests.launch import REPO
from zerotrain.engines.support import BACKENDS


def test_amsgrad_auto_is_dropped_only_where_it_must_be_and_says_so(project):
    project.configure({"optimizer.amsgrad": "auto", "engine.backend": "colossalai"})
    assert "AMSGrad is off" in project.train("--zero", 3).stdout
    assert "AMSGrad is off" not in project.train("--zero", 2, "--resume", "--steps", 5).stdout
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
