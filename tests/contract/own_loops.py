"""A user's programs around `zerotrain.wrap` and `zerotrain.train`. plain.py has each as it is without zerotrain.

Each goes on from the folder `source`, if there is one, takes its steps up to `stop`, and saves in the folder `out`.
"""

import contextlib
import json

from safetensors.torch import load_file

import zerotrain
from tests.contract.plain import make_scheduler, start
from tests.contract.updates import two_groups
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks


def my_parts(batch, engine):
    """This rank's micro-batches."""
    count = engine.config.accumulate
    parts = range(ranks.rank() * count, (ranks.rank() + 1) * count)
    return [{key: value.chunk(ranks.size() * count)[part] for key, value in batch.items()} for part in parts]


def noted(result):
    return dict(loss=result.loss, norm=result.grad_norm, applied=result.applied)


def take_step(engine, micro_batches, **settings):
    for micro_batch in micro_batches:
        engine.forward(micro_batch)
        engine.backward()
    return noted(engine.step(**settings))


def own(case, values, source, stop, out):
    """A built optimizer is driven by torch's own scheduler, and any other by rates that halve."""
    model, _, batches = start(case)
    built = "built" in case and two_groups(model, **case["built"])
    scheduler = built and make_scheduler(built, case)
    engine = zerotrain.wrap(model, engine=values["engine"], optimizer=built or values["optimizer"])
    with contextlib.closing(engine):
        result = engine.load(source) if source else dict(first=engine.state_dict(), steps=[])
        if source and scheduler:
            scheduler.load_state_dict(result["scheduler"])
        for step in range(engine.updates, stop):
            rates = None if scheduler else [rate * 0.5 ** (step // 2) for rate in engine.rates]
            parts = my_parts(batches[step][1], engine)
            result["steps"].append(take_step(engine, parts, lr=rates, clip_norm=case["train"]["clip_norm"]))
            if scheduler:
                scheduler.step()
            if step + 1 in case.get("switches", {}):
                model.let_train(case["switches"][step + 1])
        if stop < len(batches):
            engine.save(out, result | dict(scheduler=scheduler and scheduler.state_dict()))
        return result | dict(weights_by_rank=ranks.all_gather_object(engine.state_dict()))


class Switching:
    """It sets the flags only as they change, so after a resume they must come from the checkpoint."""

    def __init__(self, switches):
        self.switches, self.result = switches, {}

    def before_train(self, run):
        self.result = self.result or dict(first=run.engine.state_dict(), steps=[])

    def after_step(self, run, result):
        self.result["steps"].append(noted(result))
        if run.step in self.switches:
            run.engine.model.let_train(self.switches[run.step])

    def state_dict(self):
        return self.result

    def load_state_dict(self, state):
        self.result = state


def trainer(case, values, source, stop, out):
    """Everything is read from the files that the run leaves."""
    hook, model = Switching(case.get("switches", {})), start(case)[0]
    values = values | dict(hooks=[hook], train=values["train"] | dict(steps=stop, tensorboard=False))
    if "built" in case:
        values |= dict(model=model, optimizer=two_groups(model, **case["built"]))
    zerotrain.train(values, work_dir=out, resume=source or False)
    ranks.barrier()
    result = hook.result | dict(run=json.loads((out / "run.json").read_text()))
    result |= dict(average=load_file(out / "model_ema.safetensors")) if "ema" in case else {}
    return result | dict(weights_by_rank=[load_file(out / "model.safetensors")])


def gan(case, values, *_):
    (pair, _, batches), steps, clip_norm = start(case), [], case["train"]["clip_norm"]
    settings = dict(engine=values["engine"], optimizer=values["optimizer"])
    engines = {name: zerotrain.wrap(part, **settings) for name, part in pair.named_children()}

    def weights():
        return {f"{name}.{key}": value for name in engines for key, value in engines[name].state_dict().items()}

    with contextlib.closing(engines["discriminator"]) as judge, contextlib.closing(engines["generator"]) as artist:
        first = weights()
        for _, batch in batches:
            noise = [part["x"].to(devices.current()) for part in my_parts(batch, artist)]
            fakes = artist.infer(lambda noise=noise: [pair.generator.draw(x) for x in noise])
            samples = [dict(real=x.cos(), fake=fake.clone()) for x, fake in zip(noise, fakes, strict=True)]
            steps.append(take_step(judge, samples, clip_norm=clip_norm))
            if case["freezes"]:
                pair.discriminator.requires_grad_(False)
            steps.append(take_step(artist, noise, clip_norm=clip_norm))
            if case["freezes"]:
                pair.discriminator.requires_grad_(True)
        return dict(first=first, steps=steps, weights_by_rank=ranks.all_gather_object(weights()))
