"""The authors' checkpoints, and their way with contours at test time."""

import functools

import pytest
import torch
from torch.nn import functional as F

from tests.recipes.e2ec.test_backbone import WIDTHS, published_weights
from zerotrain.perception.ops.deform_conv import deform_conv2d
from zerotrain.recipes.e2ec import E2EC, SyntheticContours
from zerotrain.recipes.e2ec.model import find_peaks

SETTINGS = {"classes": 3, "widths": WIDTHS, "head_width": 5, "refiner_width": 6, "vertices": 16}
CHANNELS = WIDTHS[2]
DILATIONS = (1, 1, 1, 2, 2, 4, 4)


class Authors:
    """The network behind the backbone as functions, which make a tensor when they first use its published name."""

    def __init__(self, steering="conv_offset_mask"):
        torch.manual_seed(0)
        self.steering = steering
        self.tensors = {f"dla.base.{name}": value / value[0].numel() for name, value in published_weights().items()}

    def tensor(self, name, *shape):
        drawn = torch.randn(shape)
        return self.tensors.setdefault(name, drawn / drawn[0].numel() ** 0.5 if drawn.ndim > 1 else drawn / 4)

    def layer(self, name, x, outputs, *kernel, bias=True, **options):
        weight = self.tensor(f"{name}.weight", outputs, x.shape[1], *kernel)
        function = (F.linear, F.conv1d, F.conv2d)[len(kernel)]
        return function(x, weight, self.tensor(f"{name}.bias", outputs) if bias else None, **options)

    def norm(self, name, x):
        mean, weight, bias = (self.tensor(f"{name}.{key}", x.shape[1]) for key in ("running_mean", "weight", "bias"))
        return F.batch_norm(
            x, mean, self.tensors.setdefault(f"{name}.running_var", torch.rand(len(mean)) + 0.2), weight, bias
        )

    def deform(self, name, x, outputs):
        first, second, mask = self.layer(f"{name}.conv.{self.steering}", x, 27, 3, 3, padding=1).chunk(3, 1)
        weight = self.tensor(f"{name}.conv.weight", outputs, x.shape[1], 3, 3)
        bias = self.tensor(f"{name}.conv.bias", outputs)
        return self.norm(
            f"{name}.actf.0", deform_conv2d(x, torch.cat([first, second], 1), mask.sigmoid(), weight, bias)
        ).relu()

    def aggregate(self, name, maps):
        merged = maps[:1]
        width = maps[0].shape[1]
        for step, coarse in enumerate(maps[1:], start=1):
            factor = maps[0].shape[2] // coarse.shape[2]
            kernel = self.tensor(f"{name}.up_{step}.weight", width, 1, 2 * factor, 2 * factor)
            projected = self.deform(f"{name}.proj_{step}", coarse, width)
            lifted = F.conv_transpose2d(projected, kernel, stride=factor, padding=factor // 2, groups=width)
            merged.append(self.deform(f"{name}.node_{step}", lifted + merged[-1], width))
        return merged

    def head(self, name, x, outputs):
        return self.layer(f"{name}.2", self.layer(f"{name}.0", x, 5, 3, 3, padding=1).relu(), outputs, 1, 1)

    def circular(self, name, x, dilation=1):
        ring = F.pad(x, (4 * dilation, 4 * dilation), "circular")
        return self.norm(f"{name}.norm", self.layer(f"{name}.conv.fc", ring, 6, 9, dilation=dilation).relu())

    def snake(self, name, x):
        states = [self.circular(f"{name}.head", x)]
        for index, dilation in enumerate(DILATIONS):
            states.append(states[-1] + self.circular(f"{name}.res{index}", states[-1], dilation))
        x = torch.cat(states, 1)
        x = torch.cat([self.layer(f"{name}.fusion", x, 12, 1).amax(2, keepdim=True).expand(-1, -1, 16), x], 1)
        x = self.layer(f"{name}.prediction.2", self.layer(f"{name}.prediction.0", x, 12, 1).relu(), 3, 1).relu()
        return self.layer(f"{name}.prediction.4", x, 2, 1).mT

    def __call__(self, maps, cells, clamp):
        """The heat map's logits, and the final contours in pixels. On the way, contours are in the map's cells."""
        results = []
        for sweep in range(3):
            maps = [*maps[: 2 - sweep], *self.aggregate(f"dla.dla_up.ida_{sweep}", maps[2 - sweep :])]
            results.insert(0, maps[-1])
        x = self.aggregate("dla.ida_up", results)[-1]
        extent = torch.tensor([x.shape[3], x.shape[2]])
        limit = functools.partial(torch.clamp, min=0 * extent, max=extent - 1) if clamp else torch.clone

        def sample(features, points):
            return F.grid_sample(features, (2 * points / extent - 1)[None], align_corners=False)[0].transpose(0, 1)

        offsets = self.head("dla.wh", x, 32)[0, :, cells[:, 1], cells[:, 0]].T.reshape(-1, 16, 2)
        contours = limit(cells[:, None] + 10 * offsets)
        refine = "train_decoder.refine"
        sampled = sample(self.head(f"{refine}.trans_feature", x, CHANNELS), torch.cat([cells[:, None], contours], 1))
        hidden = self.layer(f"{refine}.trans_poly", sampled.flatten(1), 64, bias=False)
        contours = limit(contours + 4 * self.layer(f"{refine}.trans_fuse", hidden, 32).view(-1, 16, 2))
        for name in ("gcn.evolve_gcn", "gcn.evolve_gcn0", "gcn.evolve_gcn1"):
            from_corner = 4 * (contours - contours.amin(1, keepdim=True))
            contours = contours + self.snake(name, torch.cat([sample(x, contours), from_corner.mT], 1)) / 4
        return self.head("dla.ct_hm", x, 3), 4 * contours


def authors_tensors(steering="conv_offset_mask"):
    authors = Authors(steering)
    authors(
        [torch.rand(1, width, 8 >> level, 8 >> level) for level, width in enumerate(WIDTHS[2:])],
        torch.ones(1, 2).long(),
        False,
    )
    counters = [name.replace("running_var", "num_batches_tracked") for name in authors.tensors]
    authors.tensors = dict.fromkeys(counters, torch.tensor(7)) | authors.tensors
    return authors


@pytest.mark.parametrize(("steering", "clamp"), [("conv_offset_mask", True), ("conv_offset", False)])
@torch.no_grad()
def test_converted_weights_give_the_contours_of_the_authors_network(steering, clamp):
    authors = authors_tensors(steering)
    model = E2EC(**SETTINGS, clamp_contours=clamp, nms_iou=2, max_detections=6).eval()
    model.load_state_dict(model.convert_weights(authors.tensors, {}))
    scenes = SyntheticContours()
    seen = {}
    batch = scenes.collate([scenes[0]])
    batch["image"] = batch["image"][:, :, :32]
    # Far enough from the picture's edges for the final clamp not to act.
    batch["origin"] = batch["origin"] + 500
    batch["size"] = batch["size"] + 1000
    model.backbone.register_forward_hook(lambda _, __, maps: seen.update(maps=maps))
    model.heat_head.register_forward_hook(lambda _, __, logits: seen.update(logits=logits))
    (found,) = model.predict(batch)
    cells = find_peaks(seen["logits"].sigmoid(), 6)[2][0]
    logits, contours = authors(seen["maps"], cells, clamp)
    torch.testing.assert_close(seen["logits"], logits)
    torch.testing.assert_close(found["contours"] - 500, contours, atol=1e-3, rtol=0)
    assert (authors(seen["maps"], cells, not clamp)[1] - contours).abs().max() > 1


def test_only_the_authors_names_convert_and_a_stranger_among_them_stays():
    model = E2EC(**SETTINGS)
    assert model.convert_weights(model.state_dict(), {}) is None
    assert "gcn.evolve_gcn2.fusion.bias" in model.convert_weights(
        authors_tensors().tensors | {"gcn.evolve_gcn2.fusion.bias": torch.ones(1)}, {}
    )
