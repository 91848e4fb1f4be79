"""The other members of DeepSpeed's engine, in one process."""

import contextlib

import pytest
import torch
from torch.nn import functional as F

import zerotrain as deepspeed
from tests.switching.ds_script import ADAM, Net, samples, scheduler

X, Y = samples()[:4]


@pytest.fixture
def start():
    with contextlib.ExitStack() as engines:

        def start(seed=0, **ds_config):
            torch.manual_seed(seed)
            usual = dict(train_batch_size=4, optimizer=ADAM, zero_optimization=dict(stage=3))
            engine, *_ = deepspeed.initialize(model=Net(), config=usual | ds_config, backend="torch")
            engines.callback(engine.destroy)
            return engine

        yield start


def train(engine, steps=2):
    for _ in range(steps):
        engine.zero_grad()
        engine.backward(F.mse_loss(engine(X).float(), Y))
        engine.step()
    return engine


def test_nvme_gives_the_bits_of_memory(start, tmp_path):
    nvme = dict(device="nvme", nvme_path=str(tmp_path))
    on_disk = train(start(zero_optimization=dict(stage=3, offload_optimizer=nvme, offload_param=nvme)))
    assert on_disk._engine.config.shards_in_files
    torch.testing.assert_close(on_disk.module_state_dict(), train(start()).module_state_dict(), atol=0, rtol=0)


def test_a_folder_without_a_checkpoint_gives_none(start, tmp_path):
    assert start().load_checkpoint(tmp_path / "new") == (None, None)
    with pytest.raises(deepspeed.InputError, match="no checkpoint at"):
        start().load_checkpoint(tmp_path, tag="missing")


@pytest.mark.parametrize("flag", [dict(load_module_only=True), dict(load_optimizer_states=False)])
def test_the_weights_load_alone(start, tmp_path, flag):
    first = train(start(scheduler=scheduler("WarmupLR", warmup_min_lr=0.01)))
    first.save_checkpoint(tmp_path, tag=7, client_state=dict(note="kept"))
    second = start(seed=1, scheduler=scheduler("WarmupLR"))
    path, client_state = second.load_checkpoint(tmp_path, **flag)
    assert (path, client_state["note"]) == (str(tmp_path / "7"), "kept")
    assert second.global_steps == (0 if "load_module_only" in flag else 2)
    assert not second.optimizer.state_dict()["state"]
    torch.testing.assert_close(second.module_state_dict(), first.module_state_dict())


def test_the_half_weights_are_saved_whole(start, tmp_path):
    engine = train(start(bf16=dict(enabled=True)))
    engine.save_16bit_model(tmp_path / "half")
    wanted = {name: weight.bfloat16() for name, weight in engine.module_state_dict().items()}
    torch.testing.assert_close(torch.load(tmp_path / "half/pytorch_model.bin"), wanted, atol=0, rtol=0)


def test_a_model_without_an_optimizer_only_runs(start):
    torch.manual_seed(0)
    wanted = Net()(X)
    engine = start(optimizer=None).eval()
    with torch.no_grad():
        torch.testing.assert_close(engine(X), wanted)
    assert engine.head is engine.module.head and not engine.module.training
    with pytest.raises(deepspeed.InputError, match="no optimizer"):
        train(engine)


def test_lion_trains_in_pieces(start):
    engine = train(start(optimizer=dict(type="Lion", params=dict(lr=0.01))), steps=1)
    torch.manual_seed(0)
    change = engine.module_state_dict()["head.weight"] - Net().head.weight
    torch.testing.assert_close(change.abs(), torch.full((1, 7), 0.01))
    assert engine._engine.describe()["optimizer_groups"][0]["works_on"] == "pieces"


def test_a_pipelines_member_is_refused_by_name(start):
    engine = start()
    assert not hasattr(engine, "train_batch")
    with pytest.raises(deepspeed.InputError, match=r"engine\.train_batch\. There are no pipelines"):
        engine.train_batch()
