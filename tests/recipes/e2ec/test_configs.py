import pytest
import torch

from zerotrain.config.build import build
from zerotrain.config.read.files import find_config, read_config
from zerotrain.config.read.resolving import check_config
from zerotrain.utils.patterns import outermost, select


def load(name):
    return check_config(read_config(find_config(f"e2ec/{name}")))


def test_fine_tuning_keeps_the_loss_and_the_rate_and_lowers_the_decay():
    first = load("coco")
    second = load("coco_finetune")
    assert (first.optimizer.type, second.optimizer.type) == ("adam", "sgd")
    assert (first.model["dml_start_epoch"], second.model["dml_start_epoch"]) == (10, 0)
    assert (first.train.epochs + second.train.epochs, second.optimizer.lr, second.schedule.gamma) == (160, 1e-4, 1)
    assert (second.optimizer.decay, second.train.clip_value, second.engine.sync_bn) == (1e-4, 40, True)


@pytest.mark.parametrize("name", ["coco_small", "overfit"])
def test_patterns_name_the_intended_modules(name):
    config = load(name)
    with torch.device("meta"):
        modules = dict(build(config.model, "model").named_modules())
    assert select(modules, config.engine.keep_fp32, "keep_fp32") == [f"refiners.{i}.entry" for i in range(3)]
    units = outermost(select(modules, config.engine.units, "units"))
    in_units = sum(len(list(modules[unit].parameters())) for unit in units)
    assert in_units == len(list(modules[""].parameters()))
