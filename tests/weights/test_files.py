"""The same weights as real libraries save them."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests import launch
from tests.checkpoint.test_weights import MakesAFolder
from tests.project import assert_same_weights, one_message
from tests.quick import quick_python
from tests.weights.saving import Net, net, rows
from zerotrain.errors import InputError
from zerotrain.weights.module import load_into

STILL = {
    "model": dict(type="tests.weights.saving:Net"),
    "data": dict(
        train=dict(type="tests.weights.saving:rows"), val=dict(type="tests.weights.saving:rows"), batch_size=8
    ),
    "optimizer.lr": 0.0,
    "train.steps": 1,
}
WHOLE = [
    *("plain.pth", "legacy.pth", "whole_module.pth", "compiled_and_wrapped.pth", "partly_wrapped.pth", "args.pth"),
    *("model_state_dict.pth", "own_key.pth", "hub", "hub/model.safetensors.index.json", "hub_bin", "lightning.ckpt"),
    *("mmengine/epoch_1.pth", "step_00000003", "zero0", "zero2", "zero2/global_step1", "zero3"),
    *("zero1_aligned", "zero2_aligned_in_turns", "zero2/global_step1/mp_rank_00_model_states.pt"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pytest.importorskip("pytorch_lightning")
    folder, script = tmp_path_factory.mktemp("saved"), ["-m", "tests.weights.saving"]
    quick_python(*script, "libraries", folder, cwd=folder)
    launch.run(
        "torchrun", "--master_port", launch.free_port(), "--nproc_per_node", 2, *script, "sharded", folder, cwd=folder
    )
    return folder


def parameters_of(weights):
    return {name: weights[name] for name, _ in Net().named_parameters()}


@pytest.mark.parametrize("name", WHOLE)
def test_each_form_gives_the_weights(saved, name):
    fit = load_into(model := Net(), saved / name)
    assert not fit.differences()
    assert_same_weights(dict(model.state_dict()), net().state_dict())


def test_a_zero_folder_gives_the_fp32_masters_as_deepspeeds_own_script_does(saved):
    load_into(model := Net(), saved / "zero2_half")
    assert_same_weights(
        dict(model.state_dict()), {k: v.to(model.state_dict()[k]) for k, v in torch.load(saved / "masters.pth").items()}
    )
    assert not torch.equal(model.head.weight, model.head.weight.bfloat16().float())


@pytest.mark.parametrize(
    ("name", "prefix"), [("lightning.ckpt", "model."), ("step_00000003", "app.model."), ("zero3", "")]
)
def test_finetune_and_eval_take_them_on_two_ranks_and_say_what_they_took(project, saved, name, prefix):
    project.configure(STILL)
    done = project.train("--finetune", saved / name, "--nproc", 2, "--zero", 3)
    assert "Took 12 of 12 tensors" in done.stdout and (f'Dropped the prefix "{prefix}"' in done.stdout) == bool(prefix)
    assert_same_weights(parameters_of(project.weights()), parameters_of(net().state_dict()))
    record = project.info()["finetune"]
    assert (record["dropped_prefix"], len(record["loaded"]), record["missing"]) == (prefix, 12, [])
    assert ("criterion.weight" in record["unused"]) == (name == "lightning.ckpt")
    scores = json.loads(project.zerotrain("eval", "toy.json", saved / name, "--json").stdout)
    assert scores["loss"] == pytest.approx(net()(rows()).item())


def test_a_new_head_with_renames_and_exclusions_stands_in_run_json_also_after_a_resume(project):
    theirs = {f"net.{k.replace('backbone', 'trunk')}": v for k, v in net().state_dict().items()}
    torch.save(theirs, project.folder / "theirs.pth")
    project.configure(STILL | {"model.outputs": 3})
    flags = ["--finetune", "theirs.pth", "--rename", "trunk=backbone", "--exclude", "head", "backbone.1.running_*"]
    done = project.train(*flags)
    torch.manual_seed(0)
    head = Net(3).head.state_dict(prefix="head.")
    expected = parameters_of(net().state_dict() | head)
    assert_same_weights(parameters_of(project.weights()), expected)
    project.train(*flags, "--resume", "--steps", 2)
    record = project.info()["finetune"]
    assert sorted(record["excluded"]) == [
        "backbone.1.running_mean",
        "backbone.1.running_var",
        "head.bias",
        "head.weight",
    ]
    assert len(record["loaded"]) == 8 and "warning" not in done.stdout
    one_message(
        project.zerotrain("eval", "toy.json", "theirs.pth", "--rename", "trunk=backbone", ok=False),
        "head.weight (saved [1, 7]",
    )
    one_message(project.train("--exclude", "head", into="other", ok=False), "--finetune")


def test_what_cannot_be_meant_is_refused_on_all_ranks(project, saved):
    weights = {name: tensor.clone() for name, tensor in net().state_dict().items()}
    # Only the second rank's piece holds it.
    weights["backbone.0.weight"][-1, -1] = torch.inf
    save_file(weights, project.folder / "diverged.safetensors")
    torch.save({"backbone.1.num_batches_tracked": torch.tensor(5)}, project.folder / "counter.pth")
    project.configure(STILL)
    for name, words in [
        (saved / "placeholders.pth", "holds empty placeholders"),
        (next(saved.glob("hub/model-00001-*")), "one shard of several"),
        ("diverged.safetensors", "backbone.0.weight holds NaN or infinity"),
        ("counter.pth", "fills none of its parameters"),
    ]:
        one_message(project.train("--finetune", name, "--nproc", 2, "--zero", 3, ok=False), str(name), words)
    assert not (project.run / "run.json").exists()


@pytest.mark.parametrize(
    ("folder", "lost", "words"),
    [
        ("hub", "model-00002-*", "lacks model-00002"),
        ("step_00000003", "__1_0.distcp", "__1_0.distcp is missing"),
        ("zero2", "*/zero_pp_rank_1_*optim*", "saved by 2 ranks, and has only 1"),
        ("zero3", "*/zero_pp_rank_1_*model*", "saved by 2 ranks"),
        ("zero3", "*/*optim*", "saved by 2 ranks, and has only 0"),
        ("mmengine", "*.pth", "holds no weights"),
    ],
)
def test_a_folder_that_lacks_a_file_is_refused(saved, tmp_path, folder, lost, words):
    copy = shutil.copytree(saved / folder, tmp_path / "copy")
    for path in copy.glob(lost):
        path.unlink()
    with pytest.raises(InputError, match=words):
        load_into(Net(), copy)


def test_a_zero_folder_with_gaps_that_it_does_not_record_is_refused(saved, tmp_path):
    copy = shutil.copytree(saved / "zero1_aligned", tmp_path / "copy")
    for path in copy.glob("*/*optim_states.pt"):
        content = torch.load(path, weights_only=False)
        del content["optimizer_state_dict"]["param_alignment_paddings"]
        torch.save(content, path)
    with pytest.raises(InputError, match="values where"):
        load_into(Net(), copy)


def test_other_things_that_are_no_whole_weights(saved, tmp_path):
    for pattern in ("*/*.distcp", "zero2/*/*optim_states.pt", "zero3/*/*model_states.pt"):
        with pytest.raises(InputError, match="one shard of several"):
            load_into(Net(), next(saved.glob(pattern)))
    torch.jit.save(torch.jit.trace(net(), rows()), tmp_path / "scripted.pt")
    torch.save(net().state_dict() | {"head.weight": torch.ones(1, 7, dtype=torch.int8)}, tmp_path / "quantised.pt")
    torch.save(net().state_dict() | {"backbone.1.running_var": torch.full([7], torch.nan)}, tmp_path / "norm.pt")
    for name, words in [
        ("scripted", "is TorchScript"),
        ("quantised", "is quantised"),
        ("norm", "running_var holds NaN"),
    ]:
        with pytest.raises(InputError, match=words):
            load_into(Net(), tmp_path / f"{name}.pt")


def test_no_code_runs_from_any_kind_of_file(saved, tmp_path):
    trap = MakesAFolder(tmp_path / "ran")
    copy = shutil.copytree(saved / "zero2", tmp_path / "zero")
    (path,) = copy.glob("*/*model_states.pt")
    torch.save(torch.load(path, weights_only=False) | {"trap": trap}, path)
    assert not load_into(Net(), copy).differences()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(InputError, match="damaged"):
        load_into(Net(), tmp_path)
    assert not (tmp_path / "ran").exists()
