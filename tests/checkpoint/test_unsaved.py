"""Weights that a model loads by itself are left out of checkpoints for as long as they are what it loaded."""

import pytest
import torch

from tests import toy
from tests.project import assert_same_weights


class Adapted(toy.Net):
    """Its first parameter is frozen. From the second epoch on it may be thawed or written."""

    def __init__(self, later=None):
        super().__init__()
        name = next(iter(dict(self.named_parameters())))
        self.not_in_checkpoints, self.later = [name], later
        self.get_parameter(name).requires_grad_(False)

    def set_epoch(self, epoch):
        base = self.get_parameter(self.not_in_checkpoints[0])
        if epoch and self.later == "thawed":
            base.requires_grad_()
        if epoch and self.later == "written":
            with torch.no_grad():
                base.fill_(0.1)


@pytest.mark.parametrize("later", [None, "thawed", "written"])
def test_a_resume_has_them_either_way(project, later):
    model = dict(type=f"{__name__}:Adapted", later=later)
    project.configure({"model": model, "data.batch_size": len(toy.Points()), "engine.zero": 3})
    project.train(into="unbroken")
    project.train("--steps", 2)
    project.train("--resume")
    assert_same_weights(project.weights(), project.weights("unbroken"))
    assert (Adapted().not_in_checkpoints[0] in project.weights()) == bool(later)
