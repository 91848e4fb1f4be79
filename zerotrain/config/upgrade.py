"""Gives a run that an earlier release stored the settings that it began with. Nothing else knows those releases."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from zerotrain.config.hints import are_named
from zerotrain.config.schema import Config
from zerotrain.utils.departures import Departure

# By a spec's type, the defaults that version 1 had.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "3dssd": {"init": "torch"},
    "e2ec": {"clamp_contours": False},
    "huggingface": {"ignore_mismatched_sizes": True},
    "kitti": {"independent_frames": True},
    "lidar_folder": {"independent_frames": True},
    "pointpillars": {"norm_momentum": 0.01, "train_pillars": 16000, "test_pillars": 40000},
}
# By a spec's type, the switch whose published behaviour is now the only one, and what that means for a run without it.
_ALWAYS_ON = {
    "3dssd": ("nms_per_class", "3DSSD suppresses boxes within each class"),
    "coco_contours": ("published_targets", "E2EC's target contours are the published ones"),
}
# Version 1 went on with these, after a note.
_FORMERLY_NOTED: list[Departure] = ["split_loss", "split_state", "summed_entries", "stream_order", "mmengine_settings"]


def is_stored_by_version_1(values: Mapping[str, Any]) -> bool:
    """A run's config.json spells out every key, and that of version 1 has no version."""
    engine = values.get("engine")
    is_spelt_out = isinstance(engine, Mapping) and engine.keys() >= {"sync_bn", "loss_scale_window", "options", "units"}
    return is_spelt_out and "import_paths" in values and "config_version" not in values


def with_former_defaults(config: Config, stored: Mapping[str, Any]) -> Config:
    """`config` as version 1 read it. A value in the run's `stored` config goes before a former default."""
    stored_data = stored.get("data", {})
    val = config.data.val
    stored_val = stored_data.get("val")
    if val is not None and are_named(val):
        val = {name: _upgraded(spec, (stored_val or {}).get(name)) for name, spec in val.items()}
    else:
        val = _upgraded(val, stored_val)
    data = dataclasses.replace(config.data, train=_upgraded(config.data.train, stored_data.get("train")), val=val)
    engine = config.engine
    if engine.sync_bn is None:
        engine = dataclasses.replace(engine, sync_bn=stored.get("engine", {}).get("sync_bn", False))
    schedule = config.schedule
    if schedule.unit == "steps" and 0 < (schedule.warmup or 0) < 1:
        schedule = dataclasses.replace(schedule, warmup=1)
    model = _upgraded(config.model, stored.get("model"))
    return dataclasses.replace(config, model=model, data=data, engine=engine, schedule=schedule)


def with_former_departures(config: Config) -> Config:
    """Only for going on with a run. A new one from its config.json is held to today's rules."""
    accept = list(dict.fromkeys([*config.train.accept, *_FORMERLY_NOTED]))
    return dataclasses.replace(config, train=dataclasses.replace(config.train, accept=accept))


def is_its_own_doing(key: str) -> bool:
    """Whether the upgrade sets or drops this dotted key, so that it is no change of the user's."""
    names = {"accept", "unhonoured", "fit_road", "skip_beyond_hard", *(switch for switch, _ in _ALWAYS_ON.values())}
    return key.rpartition(".")[2] in names.union(*_FORMER_DEFAULTS.values())


def what_changes(stored: Mapping[str, Any]) -> Iterator[str]:
    """What a run of version 1 cannot keep."""
    for spec in (stored["model"], stored["data"]["train"]):
        key, change = _ALWAYS_ON.get(spec["type"], ("", ""))
        if key and not spec.get(key):
            yield change
    if stored["model"]["type"] == "3dssd":
        yield "3DSSD suppresses boxes by their rotated overlap"
    paste = _paste_of(stored["data"]["train"])
    if paste is not None and not paste.get("skip_beyond_hard"):
        yield "objects beyond the hard difficulty are not pasted"


def _upgraded(spec: Any, stored: Any) -> Any:
    if not isinstance(spec, dict):
        return spec
    kind = spec["type"]
    if not isinstance(stored, Mapping) or stored.get("type") != kind:
        stored = {}
    spec = {key: stored.get(key, value) for key, value in _FORMER_DEFAULTS.get(kind, {}).items()} | spec
    if kind in _ALWAYS_ON:
        spec.pop(_ALWAYS_ON[kind][0], None)
    if kind == "huggingface":
        spec = {key: value for key, value in spec.items() if key not in _never_reached_the_weights(spec)}
    if (paste := _paste_of(spec)) is not None:
        paste = {key: value for key, value in paste.items() if key != "skip_beyond_hard"}
        if paste.get("on_road"):
            paste.setdefault("fit_road", False)
        spec["augmentations"] = spec["augmentations"] | {"paste": paste}
    return spec


def _never_reached_the_weights(spec: Mapping[str, Any]) -> set[str]:
    """A checkpoint of adapters lacks the base, which must be the one that was loaded then."""
    return {"dtype", "torch_dtype"} | (
        {"revision", "subfolder", "cache_dir"} if spec.get("lora") is not None else set()
    )


def _paste_of(spec: Mapping[str, Any]) -> Mapping[str, Any] | None:
    augmentations = spec.get("augmentations")
    if spec["type"] not in ("kitti", "lidar_folder", "synthetic_kitti") or not isinstance(augmentations, Mapping):
        return None
    paste = augmentations.get("paste")
    return paste if isinstance(paste, Mapping) else None
