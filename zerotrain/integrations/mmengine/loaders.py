"""Translates train_dataloader, val_dataloader and val_evaluator."""

from typing import Any

from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Section, Values, type_name


def translate_training(loader: Section, values: Values, library: Values, counts: int) -> None:
    sampler = {"type": "DefaultSampler"} | loader.section("sampler").left
    batches = loader.section("batch_sampler").left
    drop_last = bool(loader.take("drop_last"))
    kind = type_name(sampler["type"])
    shuffle = sampler.get("shuffle", True)
    values["data"] |= {"train": _dataset(loader, library), "workers": loader.take("num_workers", 0)}
    values["data"]["batch_size_per_rank"] = loader.count("batch_size", 1) * counts
    is_plain = kind == "DefaultSampler" or (kind == "InfiniteSampler" and not shuffle)
    if kind == "TrackImgSampler":
        loader.drop(f"sampler.type={kind}", "it names frames of videos, and whole samples come in a plain shuffle")
        if batches:
            loader.drop(f"batch_sampler.type={type_name(batches.get('type'))}", "it needs that sampler")
    elif is_plain and not batches and not drop_last and sampler.keys() <= {"type", "shuffle", "round_up", "_scope_"}:
        values["data"]["shuffle"] = shuffle
    else:
        spec = {"type": "mmengine_sampler", "sampler": pack(sampler), "batch_sampler": pack(batches or None)}
        values["data"]["sampler"] = spec | {"drop_last": drop_last, "counts": counts} | library
    loader.pass_over("prefetch_factor", "timeout", "multiprocessing_context", "pin_memory_device")
    loader.close(persistent_workers=..., pin_memory=...)


def translate_validation(runner: Section, values: Values, library: Values) -> bool:
    """Return whether the config validates."""
    loader = runner.section("val_dataloader")
    evaluator = runner.take("val_evaluator")
    if not loader.left:
        return False
    dataset = values["data"]["val"] = _dataset(loader, library) | {"with_metainfo": True}
    values["evaluation"]["batch_size"] = loader.count("batch_size", 1)
    if evaluator:
        roots = {key: dataset[key] for key in ("root", "data_root")}
        values["evaluation"]["metric"] = {"type": "mmengine_metric", "config": pack(evaluator), **library, **roots}
    if (kind := loader.section("sampler").kind("DefaultSampler")) != "DefaultSampler":
        loader.drop(f"sampler.type={kind}", "each sample is evaluated once, in order", trains=False)
    loader.close(trains=False, persistent_workers=..., pin_memory=..., num_workers=..., drop_last=False)
    loop = runner.section("val_cfg")
    if (kind := loop.kind("ValLoop")) != "ValLoop":
        loop.drop(f"type={kind}", "zerotrain runs its own loop", trains=False)
    loop.close(trains=False, fp16=False)
    return True


def _dataset(loader: Section, library: Values) -> Values:
    dataset = loader.need("dataset")
    root = _data_root(dataset)
    spec = {"type": "mmengine_dataset", "config": pack(dataset), "collate_fn": pack(loader.take("collate_fn"))}
    return spec | library | {"root": root, "data_root": root}


def _data_root(node: Any) -> str | None:
    """The first one in a data set, or in those that it wraps."""
    if isinstance(node, dict) and node.get("data_root"):
        return pack(node["data_root"])
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ()
    return next(filter(None, map(_data_root, parts)), None)
