"""A stored config may name a class by a module that it has since left."""

import pkgutil

import pytest

from tests.project import BASE
from zerotrain import InputError
from zerotrain.config import upgrade
from zerotrain.config.build import locate
from zerotrain.config.read.resolving import check_config, to_json


@pytest.mark.parametrize(
    ("released", "short"),
    [
        ("huggingface:HuggingFaceModel", "huggingface"),
        ("huggingface:TokenisedText", "huggingface_text"),
        ("huggingface:PretrainedFolder", "huggingface_folder"),
        # A run's config.json names an object that was built in Python by the module of its class.
        ("huggingface.model:HuggingFaceModel", "huggingface"),
        ("huggingface.text:TokenisedText", "huggingface_text"),
        ("huggingface.pretrained_folder:PretrainedFolder", "huggingface_folder"),
        ("mmengine.dataset:MMEngineDataset", "mmengine_dataset"),
        ("mmengine.metric:MMEngineMetric", "mmengine_metric"),
        ("mmengine.model:MMEngineModel", "mmengine"),
        ("mmengine.schedule:MMEngineSchedule", "mmengine_schedule"),
    ],
)
def test_a_stored_type_is_the_same_class(released, short):
    stored = to_json(check_config(BASE)) | dict(hooks=[dict(type=f"zerotrain.adapters.{released}")])
    del stored["config_version"]
    assert locate(check_config(stored).hooks[0]["type"], "model") is locate(short, "model")


@pytest.mark.parametrize("released", ["zerotrain.prompts:Prompts", "zerotrain.recipes.e2ec.data:ContourDataset"])
def test_a_moved_data_set_is_found(released):
    assert isinstance(pkgutil.resolve_name(upgrade.present_name(released)), type)


def test_a_users_config_is_told_the_new_name():
    config = check_config(BASE | dict(model=dict(type="zerotrain.adapters.huggingface:HuggingFaceModel")))
    with pytest.raises(InputError, match=r'has moved\. Write "zerotrain\.integrations\.huggingface:HuggingFaceModel"'):
        locate(config.model["type"], "model")
