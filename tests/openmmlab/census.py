"""Translates every config that a package ships: python -m tests.openmmlab.census mmdet3d mmdet mmseg

It prints a line of JSON for each package. A config that fails is put to mmengine, and is set aside if mmengine cannot
read it, finds nothing to train in it, or cannot build its model in this environment.
"""

import contextlib
import importlib
import io
import json
import re
import sys
from collections import Counter
from pathlib import Path

from mmengine import Config
from mmengine.registry import MODELS

from tests.integrations.runner import parse
from zerotrain.cli import options
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.library import building
from zerotrain.runtime import console
from zerotrain.runtime.launch import children


def unhonoured(path):
    """The parts of this config for which training is refused."""
    with contextlib.redirect_stderr(io.StringIO()):
        config = options.load_config(parse([path, "--backend", "torch"]))
    return [line.rpartition(": ")[0] for line in config.hooks[0].get("unhonoured", [])]


def why_no_runner_trains(path):
    try:
        config = Config.fromfile(path)
    except Exception:
        return "mmengine cannot read it, or import what it names"
    parts = [config.get("model"), config.get("train_cfg"), config.get("optim_wrapper")]
    if not all([*parts, (config.get("train_dataloader") or {}).get("dataset")]):
        return "it has no model, data set, optimizer or loop"

    def build():
        with building("model", config.get("default_scope", "mmengine"), None):
            MODELS.build(config.model)

    try:
        with console.muted():
            children.call(build)
    except children.ChildFailure:
        return "mmengine cannot build its model here"
    return None


def count(package):
    importlib.import_module(f"{package}.models")
    importlib.import_module(f"{package}.engine")
    folder = Path(sys.modules[package].__file__).parent / ".mim" / "configs"
    paths = [path for path in sorted(folder.rglob("*.py")) if "_base_" not in path.parts]
    whole, aside, left, refused = 0, Counter(), Counter(), {}
    for path in paths:
        try:
            lines = unhonoured(path)
        except Exception as error:
            if reason := why_no_runner_trains(path):
                aside[reason] += 1
            else:
                refused[path.name] = str(error)[:200] if isinstance(error, InputError) else repr(error)[:200]
        else:
            whole += not lines
            left.update({re.sub(r"\[\d+\]", "[]", line) for line in lines})
    trainable = len(paths) - aside.total()
    return dict(
        package=package, files=len(paths), trainable=trainable, whole=whole, aside=aside, left=left, refused=refused
    )


if __name__ == "__main__":
    # A text model would fetch its files as it is built, and the engines only take time to import.
    sys.modules.update(dict.fromkeys(["transformers", "colossalai", "deepspeed", "bitsandbytes"]))
    for name in sys.argv[1:]:
        print(json.dumps(count(name)), flush=True)
