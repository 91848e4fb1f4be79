"""mmpretrain's own shipped configs, unchanged. They need torchvision: see docs/guides/mmengine.md."""

import importlib.util
import json
import math
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import launch

PACKAGE = importlib.util.find_spec("mmpretrain")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(PACKAGE is None, reason="needs mmpretrain")]


def shipped(name):
    return Path(PACKAGE.origin).parent / ".mim" / "configs" / name


def write_digits(folder, prefix, count):
    """MNIST's files, in which the place of a bright bar tells the class."""
    labels = np.arange(count, dtype=np.uint8) % 10
    images = np.random.default_rng(count).integers(64, size=(count, 28, 28), dtype=np.uint8)
    images[np.arange(count), 4 + 2 * labels] = 255
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images.tobytes())
    (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


def test_lenet_matches_the_runner(tmp_path):
    write_digits(tmp_path / "data" / "mnist", "train", 512)
    write_digits(tmp_path / "data" / "mnist", "t10k", 200)
    config = shipped("lenet/lenet5_mnist.py")
    runs = [[str(config), "runner", {"randomness.seed": 0}]]
    launch.run(sys.executable, "-m", "tests.integrations.oracle", json.dumps(runs), cwd=tmp_path)
    launch.zerotrain("train", config, "--backend", "deepspeed", "--zero", 3, "--work-dir", "ours", cwd=tmp_path)
    ours, theirs = (load_file(tmp_path / run / "model.safetensors") for run in ("ours", "runner"))
    score = launch.records(tmp_path / "ours", "val")[-1]["accuracy/top1"]
    print(f"largest difference {max((ours[name] - theirs[name]).abs().max() for name in theirs):.1e}, top-1 {score}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    assert score == json.loads((tmp_path / "runner" / "scores.json").read_text())["accuracy/top1"]


def test_deit_trains_at_stage_3(tmp_path):
    from PIL import Image

    for i in range(4):
        for split in ("train", "val"):
            (tmp_path / split / f"class{i}").mkdir(parents=True)
            pixels = np.random.default_rng(i).integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / split / f"class{i}" / "0.jpg")
    (tmp_path / "meta").mkdir()
    for split in ("train", "val"):
        (tmp_path / "meta" / f"{split}.txt").write_text("".join(f"class{i}/0.jpg {i}\n" for i in range(4)))
    words = [shipped("deit/deit-tiny_4xb256_in1k.py"), "--data-root", tmp_path, "--backend", "colossalai", "--zero", 3]
    words += ["--batch-size", 4, "--steps", 2, "--work-dir", tmp_path / "run"]
    done = launch.zerotrain("train", *words, "--cfg-options", "data.workers=0")
    assert "visualizer" in done.stderr and "mmengine - INFO" not in done.stdout
    assert launch.records(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(1000), abs=0.5)
    assert "accuracy/top5" in launch.records(tmp_path / "run", "val")[-1]
    [undecayed] = json.loads((tmp_path / "run" / "config.json").read_text())["optimizer"]["groups"]
    assert undecayed["weight_decay"] == 0 and "backbone.cls_token" in undecayed["match"]
