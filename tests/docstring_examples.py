"""Runs the example in each public name's docstring, and compares that of `wrap` with plain torch."""

import argparse
import inspect
import textwrap

import pytest
import safetensors.torch
import torch
from torch.optim import swa_utils

import zerotrain
from tests import toy


def example(name, **given):
    """The variables that it leaves."""
    variables = dict(zerotrain=zerotrain, torch=torch, safetensors=safetensors, **given)
    exec(textwrap.dedent(inspect.getdoc(getattr(zerotrain, name)).split("Example:\n")[1]), variables)
    untried.remove(name)
    return variables


def net():
    torch.manual_seed(0)
    return toy.Net()


def plain_average(batches):
    model = net()
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    for batch in batches:
        optimizer.zero_grad()
        model(batch)["loss_fit"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    return average.module


if __name__ == "__main__":
    untried = set(zerotrain.__all__) - {"__version__", "protocols", "zero"}
    batches = list(torch.utils.data.DataLoader(toy.Points(), 6))
    plain = dict(loader=[(batch, None) for batch in batches], criterion=lambda losses, _: losses["loss_fit"])
    engine = example("wrap", model=net(), **plain)["engine"]
    # The next example's `load` has to undo this step.
    engine.forward(batches[0])
    engine.backward()
    example("StepResult", result=engine.step(lr=0.5))
    batch = {key: value.to("cuda" if torch.cuda.is_available() else "cpu") for key, value in batches[0].items()}
    predictions = example("Engine", engine=engine, batch=batch)["predictions"]
    torch.testing.assert_close(predictions.cpu(), plain_average(batches).predict(batches[0]), atol=1e-5, rtol=0)

    assert example("add_config_arguments", argparse=argparse)["arguments"].deepspeed_config is None
    assert example("init_distributed")["rank"] == 0
    pairs = [(batch["x"], batch["y"][:, None]) for batch in batches]
    given = dict(model=torch.nn.Linear(5, 1), loader=pairs, criterion=torch.nn.MSELoss())
    loaded = example("DeepSpeedEngine", engine=example("initialize", **given)["engine"])["client_state"]
    assert (loaded["epoch"], loaded["global_steps"]) == (1, len(batches))

    example("InputError", model=net())
    with pytest.raises(zerotrain.InputError, match=r"ema\.decay must be below 1"):
        zerotrain.wrap(net(), ema=dict(decay=1))

    trained = example("train", model=net(), dataset=toy.Points())
    validated = trained["config"] | dict(data=dict(train=toy.Points(), val=toy.Points(), batch_size=6))
    assert example("evaluate", config=validated)["scores"]["loss"] > 0
    assert len(example("predict", config=validated, unlabelled=[{"x": x} for x in toy.Points(4).x])["rows"]) == 4
    first = example("TrainResult", result=trained["result"])["weights"]
    assert torch.equal(first["frozen.weight"], net().frozen.weight)
    torch.testing.assert_close(safetensors.torch.load_file(example("export")["path"]), first, rtol=0, atol=0)
    hooks = [example("Run")["Unfreeze"](), example("Hook")["StopWhenLow"]()]
    thawed = zerotrain.train(trained["config"] | dict(model=net(), hooks=hooks), work_dir="thawed")
    last = safetensors.torch.load_file(thawed.work_dir / "model.safetensors")
    assert not torch.equal(last["frozen.weight"], first["frozen.weight"])
    example("TrainingError", config=trained["config"] | dict(model=toy.Net(fault="always_nan")))
    matching = dict(predicted=torch.tensor([1.0, 5.0, 4.0]), boxes=1.0, matched=torch.tensor([True, False, True]))
    assert float(example("global_mean", **matching)["box_loss"]) == 1.5
    assert not untried, untried
