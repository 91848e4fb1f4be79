"""A misspelt optional method is an error, and a method that only has a similar name is not."""

import contextlib

import pytest
import torch
from torch import nn

import zerotrain
from zerotrain import InputError
from zerotrain.config.schema import EngineConfig, OptimizerConfig
from zerotrain.data.datasets import check_dataset
from zerotrain.engine.build import open_engine
from zerotrain.protocols import _OPTIONAL, Dataset, Metric, Model, Sampler, Schedule, Stream, Writer, refuse_near_misses
from zerotrain.runtime.mesh.mesh import Mesh
from zerotrain.training.hooks import Hook
from zerotrain.utils.spelling import _is_one_typo


def having(*names, base=nn.Module, **members):
    return type("Mine", (base,), dict.fromkeys(names, lambda self, argument: 1) | members)()


@pytest.mark.parametrize(
    ("protocol", "name", "meant"),
    [
        (Model, "set_epochs", "set_epoch"),
        (Model, "setEpoch", "set_epoch"),
        (Model, "loss_weights", "loss_weight"),
        (Model, "loss_weigth", "loss_weight"),
        (Model, "predicts", "predict"),
        (Schedule, "momentums", "momentum"),
        (Hook, "state_dicts", "state_dict"),
    ],
)
def test_a_near_miss_names_the_right_spelling_unless_that_is_there_too(protocol, name, meant):
    base = {Model: nn.Module, Schedule: object, Hook: zerotrain.Hook}[protocol]
    with pytest.raises(
        InputError, match=rf"here \(Mine\) has a method {name}, .* Did you mean {meant}\? .* underscore"
    ):
        refuse_near_misses(having(name, base=base), protocol, "here")
    refuse_near_misses(having(name, meant, base=base), protocol, "here")
    refuse_near_misses(having(f"_{name}", base=base), protocol, "here")


@pytest.mark.parametrize("name", ["after_epoch", "on_train_end", "before_step"])
def test_an_unknown_event_is_an_error_in_a_working_hook_too(name):
    with pytest.raises(InputError, match=rf"hooks\[0\] \(Mine\) has a method {name}, which would never be called"):
        refuse_near_misses(having("after_step", "before_train", "after_train", name, base=Hook), Hook, "hooks[0]")


def with_arguments(name, count):
    methods = [lambda self: 1, lambda self, a: 1, lambda self, a, b: 1, lambda self, a, b, c: 1]
    return having(base=object, **{name: methods[count]})


@pytest.mark.parametrize(
    ("protocol", "name", "count", "meant"),
    [
        (Model, "loss_waight", 1, "loss_weight"),
        (Model, "convert_weight", 2, "convert_weights"),
        (Dataset, "set_epochs", 1, "set_epoch"),
        (Dataset, "sample_weights", 1, "sample_weight"),
        (Dataset, "use_class", 1, None),
        (Stream, "shards", 2, "shard"),
        (Stream, "statedict", 0, "state_dict"),
        (Sampler, "set_epoc", 1, "set_epoch"),
        (Metric, "writes", 2, "write"),
        (Metric, "darw", 3, "draw"),
        (Metric, "raw", 3, None),
        (Writer, "write_picture", 2, "write_pictures"),
        (Writer, "closes", 1, "close"),
        (Writer, "clone", 1, None),
    ],
)
def test_every_protocol_is_checked(protocol, name, count, meant):
    thing = with_arguments(name, count)
    with pytest.raises(InputError, match=f"Did you mean {meant}") if meant else contextlib.nullcontext():
        refuse_near_misses(thing, protocol, "here")


def test_a_method_that_only_names_itself_is_no_helper():
    with pytest.raises(InputError, match="loss_weights"):
        refuse_near_misses(having(loss_weights=lambda self, batch: print("loss_weights")), Model, "model")


def test_a_model_is_checked_before_an_engine_takes_it():
    with pytest.raises(InputError, match=r"model \(Mine\) has a method set_epochs"):
        open_engine(lambda: having("set_epochs"), Mesh(), EngineConfig("torch"), OptimizerConfig())


def test_no_class_of_a_library_raises_an_alarm():
    """An installed package is not checked at all, so this asks the rule for names itself."""
    import mmengine.dataset
    import mmengine.model
    import transformers

    libraries = nn, mmengine.model, mmengine.dataset, torch.utils.data
    classes = [member for library in libraries for member in vars(library).values() if isinstance(member, type)]
    classes += [transformers.GPT2LMHeadModel, transformers.ResNetModel]
    names = {name.lower().replace("_", "") for cls in classes for name in dir(cls) if name[0] != "_"}
    optional = {name for kind in (Model, Dataset) for part in _OPTIONAL[kind] for name in vars(part) if name[0] != "_"}
    rights = {name.replace("_", "") for name in optional}
    assert [(name, right) for name in names - rights for right in rights if _is_one_typo(name, right)] == []


def test_a_data_set_is_checked():
    with pytest.raises(InputError, match=r"data.val \(Mine\) has a method colate, .* Did you mean collate"):
        check_dataset(having("colate", base=list, __len__=lambda self: 1), "data.val")
    check_dataset(having("collate_fn", base=list, __len__=lambda self: 1), "data.val")


def test_a_model_may_have_similar_names_for_its_own_ends():
    others = ["get_epoch", "reset_epoch", "loss_weighted", "weight_loss", "predict2", "predictor", "predict_step"]
    models = [
        having(*others),
        having(loss_weights=[1.0, 2.0]),
        having(loss_weights=property(lambda self: 1 / 0)),
        having(loss_weights=lambda self: [1.0, 2.0]),
        having("loss_weights", forward=lambda self, batch: vars(type(self))["loss_weights"](self, batch)),
    ]
    for model in models:
        refuse_near_misses(model, Model, "model")


def test_a_method_that_its_file_calls_is_a_helper():
    model = having("set_epoch_")
    model.set_epoch_(3)
    refuse_near_misses(model, Model, "model")
    with pytest.raises(InputError, match="set_epoch__"):
        refuse_near_misses(having("set_epoch__"), Model, "model")


def test_deriving_from_a_protocol_brings_no_optional_method():
    class Mine(nn.Module, zerotrain.protocols.Model):
        def forward(self, batch):
            return batch

    assert Mine()(3) == 3 and not any(hasattr(Mine(), name) for name in ("loss_weight", "predict", "set_epoch"))
