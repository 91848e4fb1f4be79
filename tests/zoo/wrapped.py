"""The oracle's loop through `zerotrain.wrap`. All ranks call it."""

import torch.distributed as dist

import zerotrain
from tests.zoo.plain import SGD, STEPS, Record


def train(architecture, backend, zero):
    model, rank, record = architecture.build(), dist.get_rank(), Record()
    # No unit is split that fits a bucket. With this one, a tiny model is cut as a large one is with the default.
    bucket_size = sum(parameter.nbytes for parameter in model.parameters()) // 16
    # The oracle is data parallel by hand: it averages the ranks' losses, and each has its own statistics.
    settings = dict(backend=backend, zero=zero, bucket_size=bucket_size, sync_bn=False)
    engine = zerotrain.wrap(model, engine=settings, optimizer=dict(type="sgd", **SGD), accept=["split_state"])
    assert zero < 3 or len(engine.describe()["units"]) > 2, "the model was not cut into several units"
    for step in range(STEPS):
        record.losses.append(engine.forward(architecture.batch(step, rank), 1 / dist.get_world_size()).total.item())
        engine.backward()
        engine.step()
        # The second evaluation shows what the first one left behind, such as a cache made from the weights.
        record.outputs.append(engine.infer(lambda: model.predict(architecture.batch(STEPS, rank))))
    # The state_dict has rank 0's buffers, and only the saved ones.
    record.last = engine.state_dict() | {name: buffer.clone() for name, buffer in model.named_buffers()}
    # Not after an error: closing may wait for the other rank, and a crash would then pass for a hang.
    engine.close()
    return record
