"""An mmengine data set, with its loader's collate function."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import stack_batch
from mmengine.registry import DATASETS, FUNCTIONS

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.library import building, moved
from zerotrain.integrations.mmengine.portable import unpack


class MMEngineDataset:
    """`data_root` is the folder as `config` has it, and `root` is where the files are.

    `switch` has the `pipeline` or the `skip_type_keys` that hold once the augmentation "before_switch" is off.
    """

    augmentations_off: frozenset[str] = frozenset()

    def __init__(
        self,
        config: dict[str, Any],
        collate_fn: dict[str, Any] | None = None,
        root: str | None = None,
        data_root: str | None = None,
        with_metainfo: bool = False,
        scope: str = "mmengine",
        imports: Any = None,
        switch: dict[str, Any] | None = None,
    ) -> None:
        with building("dataset", scope, imports):
            self.dataset = DATASETS.build(unpack(moved(config, data_root, root)))
            if hasattr(self.dataset, "full_init"):
                self.dataset.full_init()
            self._switched = self.dataset
            if switch:
                self._switched = _switched(self.dataset, unpack(moved(switch, data_root, root)))
            self._collate = _collate_function(unpack(collate_fn)) if collate_fn else _collate_by_protocol
        self.augmentations = ["before_switch"] if switch else []
        # A metric is built apart from its data set, so this reaches it with the batch.
        self._metainfo = getattr(self.dataset, "metainfo", None) if with_metainfo else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        dataset = self._switched if self.augmentations_off else self.dataset
        return dataset[index]

    def collate(self, samples: list[Any]) -> dict[str, Any]:
        return {"data": self._collate(samples), "metainfo": self._metainfo, "samples": len(samples)}


def _switched(dataset: Any, switch: dict[str, Any]) -> Any:
    """A twin that shares the annotations, since one batch may have samples from both sides of the switch."""
    twin = copy.copy(dataset)
    if "pipeline" in switch:
        twin.pipeline = Compose(switch["pipeline"])
    elif hasattr(twin, "update_skip_type_keys"):
        twin.update_skip_type_keys(switch["skip_type_keys"])
    else:
        raise InputError(f"YOLOXModeSwitchHook needs a MultiImageMixDataset, not a {type(dataset).__name__}.")
    return twin


def _collate_function(config: Any) -> Any:
    if callable(config):
        return config
    kind = config.pop("type")
    function = FUNCTIONS.get(kind) if isinstance(kind, str) else kind
    if function is None:
        raise InputError(f"collate_fn: {kind} is not in mmengine's registry of functions.")
    return functools.partial(function, **config)


def _collate_by_protocol(samples: list[Any]) -> Any:
    if isinstance(samples[0], Mapping) and "img_metas" in samples[0]:
        return {key: _collate_legacy([sample[key] for sample in samples]) for key in samples[0]}
    return pseudo_collate(samples)


def _collate_legacy(values: list[Any]) -> Any:
    """Points, boxes and `img_metas` stay lists with an item per sample. A DataContainer may ask to be stacked."""
    first = values[0]
    if isinstance(first, list) and first and hasattr(first[0], "cpu_only"):
        return [_collate_legacy(list(augmentation)) for augmentation in zip(*values, strict=True)]
    if not hasattr(first, "cpu_only"):
        return values
    contents = [value.data for value in values]
    if not first.stack:
        return contents
    if first.pad_dims:
        return stack_batch(contents, pad_value=first.padding_value)
    return torch.stack(contents)
