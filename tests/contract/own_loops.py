"""Loops of a user's own around `zerotrain.wrap`. plain.py has each as it is without zerotrain."""

import contextlib

import zerotrain
from tests.contract.plain import start
from tests.contract.updates import two_groups
from zerotrain.runtime import devices, ranks


def my_parts(batch, engine):
    """This rank's micro-batches."""
    count = engine.config.accumulate
    parts = range(ranks.rank() * count, (ranks.rank() + 1) * count)
    return [{key: value.chunk(ranks.size() * count)[part] for key, value in batch.items()} for part in parts]


def take_step(engine, micro_batches, **settings):
    for micro_batch in micro_batches:
        engine.forward(micro_batch)
        engine.backward()
    result = engine.step(**settings)
    return dict(loss=result.loss, norm=result.grad_norm, applied=result.applied)


def train_with_built_optimizer(case, settings):
    (model, _, batches), steps = start(case), []
    engine = zerotrain.wrap(model, engine=settings, optimizer=two_groups(model, **case["built"]))
    with contextlib.closing(engine):
        first = engine.state_dict()
        for step, (_, batch) in enumerate(batches):
            rates = [rate * factor**step for rate, factor in zip(engine.rates, (0.9, 0.5), strict=True)]
            steps.append(take_step(engine, my_parts(batch, engine), lr=rates, clip_norm=case["train"]["clip_norm"]))
        return dict(first=first, steps=steps, weights_by_rank=ranks.all_gather_object(engine.state_dict()))


def train_gan(case, settings):
    (gan, _, batches), steps, clip_norm = start(case), [], case["train"]["clip_norm"]
    engines = {
        n: zerotrain.wrap(part, engine=settings, optimizer=case["optimizer"]) for n, part in gan.named_children()
    }

    def weights():
        return {f"{name}.{key}": value for name in engines for key, value in engines[name].state_dict().items()}

    with contextlib.closing(engines["discriminator"]) as judge, contextlib.closing(engines["generator"]) as artist:
        first = weights()
        for _, batch in batches:
            noise = [part["x"].to(devices.current()) for part in my_parts(batch, artist)]
            fakes = artist.infer(lambda noise=noise: [gan.generator.draw(x) for x in noise])
            pairs = [dict(real=x.cos(), fake=fake.clone()) for x, fake in zip(noise, fakes, strict=True)]
            steps.append(take_step(judge, pairs, clip_norm=clip_norm))
            if case["gan"]["freeze"]:
                gan.discriminator.requires_grad_(False)
            steps.append(take_step(artist, noise, clip_norm=clip_norm))
            if case["gan"]["freeze"]:
                gan.discriminator.requires_grad_(True)
        return dict(first=first, steps=steps, weights_by_rank=ranks.all_gather_object(weights()))
