"""Random batches, and the losses that go with them."""

import torch
from torch.nn import functional

from tests.zoo.architecture import Task, tensors_in

SAMPLES, LENGTH, WORDS, CLASSES = 2, 16, 64, 5


def words(length=LENGTH):
    """The first few ids are special to one model or another."""
    return torch.randint(4, WORDS, (SAMPLES, length))


def classes(*shape, samples=SAMPLES):
    return torch.randint(CLASSES, (samples, *shape))


def regions(side, samples=SAMPLES):
    """A class for each quarter of a picture. The gradients of one for each pixel would all but cancel."""
    return classes(2, 2, samples=samples).repeat_interleave(side // 2, 1).repeat_interleave(side // 2, 2)


def pictures(side=32):
    return torch.randn(SAMPLES, 3, side, side)


def text(length=LENGTH):
    """The last sample is padded."""
    ids, mask = words(length), torch.ones(SAMPLES, length, dtype=torch.long)
    mask[-1, -(length // 4) :] = 0
    return dict(input_ids=ids, attention_mask=mask)


def own_loss(batch):
    """For a model that takes its labels with its inputs, as those of transformers do."""
    return Task(batch, lambda net, batch: net(**batch).loss.mean(), lambda net, batch: net(**batch))


def labelled(batch):
    """Cross entropy on each of the outputs, as some models have auxiliary heads."""

    def loss(net, batch):
        return sum(functional.cross_entropy(scores, batch["y"]) for scores in tensors_in(net(batch["x"])))

    return Task(batch, loss, lambda net, batch: net(batch["x"]))


def classifying(*shape):
    # BatchNorm over two values gives -1 and 1, whatever they were, and the last feature maps have a single pixel.
    return labelled(lambda: dict(x=torch.randn(4, 3, *shape), y=classes(samples=4)))


def segmenting(side):
    return labelled(lambda: dict(x=torch.randn(4, 3, side, side), y=regions(side, samples=4)))


def _objects():
    """Each picture's classes, and its boxes as a point and a size. Pictures have different numbers of them."""
    counts = torch.randint(1, 4, (SAMPLES,)).tolist()
    return [(classes(samples=n), 0.25 + 0.25 * torch.rand(n, 2), 0.2 + 0.3 * torch.rand(n, 2)) for n in counts]


def _boxes_by_centre():
    labels = [dict(class_labels=kinds, boxes=torch.cat([point, size], 1)) for kinds, point, size in _objects()]
    return dict(pixel_values=pictures(64), labels=labels)


def _boxes_by_corner():
    targets = [dict(labels=kinds, boxes=64 * torch.cat([point, point + size], 1)) for kinds, point, size in _objects()]
    return dict(x=pictures(64), targets=targets)


def _masks():
    kinds = [kinds for kinds, _, _ in _objects()]
    masks = [torch.rand(len(some), 64, 64).round() for some in kinds]
    return dict(pixel_values=pictures(64), class_labels=kinds, mask_labels=masks)


def _language():
    batch = text()
    return batch | dict(labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))


def _flow_loss(net, batch):
    return sum(functional.l1_loss(flow, batch["flow"]) for flow in net(*batch["frames"], num_flow_updates=2))


LANGUAGE = own_loss(_language)
UNPADDED = own_loss(lambda: dict(input_ids=(ids := words()), labels=ids))
SENTENCES = own_loss(lambda: text() | dict(labels=classes()))
TOKENS = own_loss(lambda: text() | dict(labels=classes(LENGTH)))
SPANS = own_loss(lambda: text() | dict(start_positions=classes(), end_positions=classes() + CLASSES))
TRANSLATION = own_loss(lambda: text() | dict(labels=words(8)))
WAVES = own_loss(lambda: dict(input_values=torch.randn(SAMPLES, 800), labels=words(4)))
SPECTRA = own_loss(lambda: dict(input_features=torch.randn(SAMPLES, 8, 32), labels=words(8)))
FRAMES = own_loss(lambda: dict(input_features=torch.randn(SAMPLES, 32, 8), labels=words(8)))
PICTURES = own_loss(lambda: dict(pixel_values=pictures(), labels=classes()))
UNLABELLED = own_loss(lambda: dict(pixel_values=pictures()))
CAPTIONS = own_loss(lambda: text() | dict(pixel_values=pictures(), return_loss=True))
PIXELS = own_loss(lambda: dict(pixel_values=pictures(64), labels=regions(64)))
MASKS = own_loss(_masks)
QUERIED_BOXES = own_loss(_boxes_by_centre)
ANCHORED_BOXES = Task(
    _boxes_by_corner,
    lambda net, batch: sum(net(list(batch["x"]), batch["targets"]).values()),
    # In eval mode the whole detector ends in a compiled operator.
    lambda net, batch: net.head(list(net.backbone(batch["x"]).values())),
)
FLOW = Task(
    lambda: dict(frames=list(torch.randn(2, 1, 3, 128, 128)), flow=torch.randn(1, 2, 128, 128)),
    _flow_loss,
    lambda net, batch: net(*batch["frames"], num_flow_updates=2),
)
