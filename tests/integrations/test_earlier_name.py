"""The package was released as zerotrain.adapters."""

import pytest

from zerotrain import InputError
from zerotrain.config.build import locate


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
def test_a_released_type_is_the_same_class(released, short):
    assert locate(f"zerotrain.adapters.{released}", "model") is locate(short, "model")


def test_a_released_import_works_and_a_wrong_one_is_named():
    from zerotrain.adapters.huggingface import HuggingFaceModel

    assert HuggingFaceModel is locate("huggingface", "model")
    with pytest.raises(InputError, match=r"No module named 'zerotrain\.adapters\.keras'"):
        locate("zerotrain.adapters.keras:Model", "model")
