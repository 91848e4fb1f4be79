"""The recipe's data sets. A sample is a scene, with a view for each agent to predict."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo import WaymoScenes
from zerotrain.recipes.motion.junctions import junction_scene
from zerotrain.recipes.motion.views import Sample, collate, make_sample

_FOLDERS = {"test": "testing", "val": "validation"}
_SYNTHETIC_VIEW = {"max_agents": 3, "max_lanes": 18}


class _Shards(Dataset[Sample]):
    collate = staticmethod(collate)

    def __init__(
        self, root: str | Path, split: str, records: str, anywhere: bool, max_agents: int, max_lanes: int
    ) -> None:
        _check_at_least(1, max_agents=max_agents, max_lanes=max_lanes)
        self.max_agents = max_agents
        self.max_lanes = max_lanes
        self.scenes = WaymoScenes(root, split, records, anywhere)

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Sample:
        sample = make_sample(self.scenes[index], self.max_agents, self.max_lanes)
        return replace(sample, of_whole_split=self.scenes.is_whole)


class WaymoMotion(_Shards):
    """Waymo Open Motion as downloaded. A view holds the nearest `max_agents` agents and `max_lanes` pieces of lane."""

    def __init__(
        self, root: str, split: str = "training", records: str = "scenario", max_agents: int = 32, max_lanes: int = 256
    ) -> None:
        super().__init__(root, split, records, False, max_agents, max_lanes)

    @classmethod
    def for_inputs(cls, inputs: Path | None, *, root: str, split: str, records: str, **view: int) -> _Shards:
        """A shard, a folder of shards, or the download's own folder for its test split."""
        if inputs is None:
            return cls(root, _FOLDERS[split], records, **view)
        return _Shards(inputs, "testing", records, anywhere=True, **view)


class SyntheticMotion(Dataset[Sample]):
    """Generated junctions. Sets with different seeds share no scene."""

    collate = staticmethod(collate)

    def __init__(self, scenes: int = 10_000, seed: int = 0) -> None:
        _check_at_least(1, scenes=scenes)
        _check_at_least(0, seed=seed)
        self.scenes = scenes
        self.seed = seed

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> Dataset[Sample]:
        return _Shards(inputs, "testing", "scenario", anywhere=True, **_SYNTHETIC_VIEW) if inputs else cls(**settings)

    def __len__(self) -> int:
        return self.scenes

    def __getitem__(self, index: int) -> Sample:
        number = range(self.scenes)[index]
        scene = junction_scene(f"junction-{self.seed}-{number:05d}", np.random.default_rng([self.seed, number]))
        return make_sample(scene, **_SYNTHETIC_VIEW)


def _check_at_least(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if value < least:
            raise InputError(f"The data set's {name} is {value}. Use {least} or more.")
