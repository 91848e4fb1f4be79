"""The trainer takes a plain model with a separate loss."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import zerotrain
from tests.own_loop.scripts import Net, samples
from tests.quick import quick

ROWS = list(samples(16))


def by_dict(output, batch):
    return F.cross_entropy(output, batch["y"])


def by_model(model, batch):
    return {"loss": F.cross_entropy(model(batch[0], scale=2.0), batch[1]), "seen": len(batch[0])}


class TakesDicts(Net):
    def forward(self, batch):
        return super().forward(batch["x"])


WEIGHTED = nn.CrossEntropyLoss(torch.arange(1.0, 6))
# The model's class, the criterion, the samples, and the plain loop's loss.
CASES = {
    "module": (Net, WEIGHTED, ROWS, lambda model, batch: WEIGHTED(model(batch[0]), batch[1])),
    "dict": (TakesDicts, by_dict, [dict(x=x, y=y) for x, y in ROWS], lambda model, batch: by_dict(model(batch), batch)),
    "model": (Net, by_model, ROWS, lambda model, batch: by_model(model, batch)["loss"]),
    "summed": (
        Net,
        dict(type="torch.nn:CrossEntropyLoss", reduction="sum"),
        ROWS,
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="sum"),
    ),
    "function": (
        Net,
        dict(type="torch.nn.functional:cross_entropy", label_smoothing=0.1),
        ROWS,
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1),
    ),
}


def config_of(model, criterion, rows):
    return dict(
        model=model,
        criterion=criterion,
        data=dict(train=rows, val=rows, batch_size=8, shuffle=False),
        optimizer=dict(type="sgd", lr=0.1),
        train=dict(epochs=1, tensorboard=False),
        engine=dict(backend="torch", zero=3, accumulate=2, units=["*"]),
    )


@pytest.mark.parametrize("name", CASES)
def test_it_ends_as_the_plain_loop_with_the_models_own_names(tmp_path, name):
    cls, criterion, rows, loss_of = CASES[name]
    model = cls()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(rows, 8):
        optimizer.zero_grad()
        loss_of(plain, batch).backward()
        optimizer.step()
    zerotrain.train(config_of(model, criterion, rows), work_dir=tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(plain.state_dict()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert type(model._parameters) is dict


def test_it_predicts_the_models_output(tmp_path):
    model = Net()
    config = config_of(model, WEIGHTED, ROWS)
    zerotrain.train(config, work_dir=tmp_path / "run")
    folder = zerotrain.predict(config, tmp_path / "run", [(x,) for x, _ in ROWS[:2]], tmp_path / "out")
    torch.testing.assert_close(torch.stack(torch.load(folder / "predictions.pt")), model(samples(16).tensors[0][:2]))


def test_a_criterion_that_would_train_is_refused(tmp_path):
    with pytest.raises(zerotrain.InputError, match="The criterion has the parameter weight"):
        zerotrain.train(config_of(Net(), nn.Bilinear(5, 1, 1), ROWS), work_dir=tmp_path)


@pytest.mark.parametrize("command", [["verify", "--backend", "torch", "--zero", 3, "--nproc", 2], ["plan"]])
def test_the_other_commands_take_it(tmp_path, command):
    (tmp_path / "config.yaml").write_text(
        'model: {type: "tests.own_loop.scripts:Net"}\n'
        'criterion: {type: "torch.nn:CrossEntropyLoss"}\n'
        'data: {train: {type: "tests.own_loop.scripts:samples"}, batch_size: 4}\n'
        "train: {steps: 2}\n"
    )
    done = quick(command[0], "config.yaml", *command[1:], cwd=tmp_path)
    assert ("same" if command[0] == "verify" else "95 parameters") in done.stdout
