"""The E2EC network: its training losses and its detections.

The losses are in fp32. Each is a sum over objects, which the model divides by its loss weight.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zerotrain.errors import InputError
from zerotrain.perception.layers import settles_norms
from zerotrain.perception.ops.sync_free import constant, group_indices
from zerotrain.recipes.e2ec.backbone import DLA34, Neck, load_imagenet_weights
from zerotrain.recipes.e2ec.contours import STRIDE, VERTICES
from zerotrain.recipes.e2ec.heads import GlobalDeformation, Refiner, dense_head, sample_features
from zerotrain.recipes.e2ec.published import from_authors
from zerotrain.tensors.floats import full_precision

BGR_MEAN = (0.408, 0.447, 0.470)
BGR_STD = (0.289, 0.274, 0.278)
HEAT_BIAS = -2.19
INITIAL_GAIN = 10
VERTEX_CHOICES = (16, 32, 64, 128)

PROBABILITY_FLOOR = 1e-4
INTERPOLATION = 10


class E2EC(nn.Module):
    """Finds object centres, predicts a contour at each, deforms it once as a whole, and refines it three times.

    The defaults are the published COCO model. With `dml`, the last refiner has no loss before `dml_start_epoch` and
    the dynamic matching loss from then on. Without it, that refiner trains like the other two. With
    `clamp_contours`, a prediction's initial and coarse contours are kept on the feature map, as the authors' are.
    """

    # What "blocks" stands for in a config.
    block_patterns = (
        "backbone.base_layer",
        "backbone.level?",
        "neck.*.project",
        "neck.*.mix",
        "*_head",
        "deformation.features",
        "refiners.?",
    )

    def __init__(
        self,
        classes: int = 80,
        widths: Sequence[int] = (16, 32, 64, 128, 256, 512),
        head_width: int = 256,
        refiner_width: int = 128,
        vertices: int = VERTICES,
        deformable: bool = True,
        dml: bool = True,
        dml_start_epoch: int = 10,
        backbone_weights: str | None = None,
        max_detections: int = 100,
        min_score: float = 0.05,
        nms_iou: float = 0.7,
        clamp_contours: bool = True,
    ) -> None:
        super().__init__()
        if len(widths) != 6:
            raise InputError(f"model.widths needs one width for each of DLA-34's 6 levels, not {list(widths)}.")
        if vertices not in VERTEX_CHOICES:
            raise InputError(f"model.vertices must be one of {VERTEX_CHOICES}, not {vertices}.")
        self.classes = classes
        self.vertices = vertices
        self.dml = dml
        self.dml_start_epoch = dml_start_epoch
        self.epoch = 0
        self.max_detections = max_detections
        self.min_score = min_score
        self.nms_iou = nms_iou
        self.clamp_contours = clamp_contours

        channels = widths[2]
        self.backbone = DLA34(widths)
        self.neck = Neck(widths[2:], deformable)
        self.heat_head = dense_head(channels, head_width, classes, bias=HEAT_BIAS)
        self.contour_head = dense_head(channels, head_width, 2 * vertices, bias=0.0)
        self.deformation = GlobalDeformation(channels, head_width, vertices)
        self.refiners = nn.ModuleList(Refiner(channels, refiner_width) for _ in range(3))
        if backbone_weights is not None:
            load_imagenet_weights(self.backbone, Path(backbone_weights).expanduser())

    def convert_weights(self, tensors: Mapping[str, Tensor], beside: Mapping[str, Any]) -> dict[str, Tensor] | None:
        return from_authors(tensors)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def loss_weight(self, batch: dict[str, Any]) -> int:
        """The objects in the batch. An empty image counts as one, since its heat map still has a loss."""
        return sum(max(count, 1) for count in batch["counts"])

    @settles_norms
    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        features = self._features(batch)
        logits = self.heat_head(features).float()
        images = group_indices(batch["counts"], logits)
        initial, coarse, first, second, third = self._contours(features, batch["cells"], batch["counts"])

        with full_precision(logits):
            heat = heat_targets(logits.shape, images, batch["labels"], batch["cells"], batch["radii"])
            targets = batch["contours"][:, :: VERTICES // self.vertices]
            if not self.dml:
                last = contour_loss(third, targets)
            elif self.epoch >= self.dml_start_epoch:
                last = dynamic_matching_loss(second, third, batch["contours"], batch["keys"], images)
            else:
                # The graph stays the same in every epoch, as engines that trace it expect.
                last = 0 * contour_loss(third, targets)
            sums = {
                "loss_heat": focal_loss(logits, heat),
                "loss_initial": 0.1 * contour_loss(initial, targets),
                "loss_coarse": 0.1 * contour_loss(coarse, targets),
                "loss_refine": (contour_loss(first, targets) + contour_loss(second, targets)) / 3,
                "loss_final": last / 3,
            }
        weight = self.loss_weight(batch)
        return {name: value / weight for name, value in sums.items()}

    def predict(self, batch: dict[str, Any]) -> list[dict[str, Tensor]]:
        """Each image's `labels`, `scores` and `contours`, best first, in the pixels of the original image."""
        canvases = batch.get("canvases", ())
        if len(set(canvases)) < 2:
            return self._detect(batch)
        # Padding to another picture's size would change what is found.
        detections = []
        for index, (height, width) in enumerate(canvases):
            alone = {key: batch[key][index : index + 1] for key in ("origin", "pixel_size", "size")}
            alone["image"] = batch["image"][index : index + 1, :, :height, :width]
            detections += self._detect(batch | alone)
        return detections

    def _detect(self, batch: dict[str, Any]) -> list[dict[str, Tensor]]:
        features = self._features(batch)
        scores, labels, cells = find_peaks(self.heat_head(features).float().sigmoid(), self.max_detections)
        found = scores > self.min_score
        counts = found.sum(dim=1).tolist()
        contours = self._contours(features, cells[found], counts, self.clamp_contours)[-1].split(counts)

        detections = []
        for image, count in enumerate(counts):
            placed = batch["origin"][image] + contours[image] * batch["pixel_size"][image]
            placed = placed.clamp(min=0).minimum(batch["size"][image])
            kept = suppress(placed, labels[image, :count], self.nms_iou)
            detections.append({"labels": labels[image, kept], "scores": scores[image, kept], "contours": placed[kept]})
        return detections

    def _features(self, batch: dict[str, Any]) -> Tensor:
        categories = batch["classes"]
        # Loose pictures have no categories, unless the weights or a file name some.
        if categories and categories != self.classes:
            raise InputError(
                f"The data set has {categories} categories, but model.classes is {self.classes}. "
                f"Set model.classes={categories}."
            )
        image = batch["image"].flip(1)
        mean, std = constant([BGR_MEAN, BGR_STD], image)[..., None, None]
        return self.neck(self.backbone((image - mean) / std))

    def _contours(self, features: Tensor, cells: Tensor, counts: Sequence[int], clamp: bool = False) -> list[Tensor]:
        """The initial, coarse and three refined contours of the objects centred on `cells` (x, y)."""
        images = group_indices(counts, cells)
        offsets = self.contour_head(features)[images, :, cells[:, 1], cells[:, 0]].float().unflatten(1, (-1, 2))
        centres = STRIDE * cells.float()

        def limited(contours: Tensor) -> Tensor:
            if not clamp:
                return contours
            last_cell = constant([features.shape[3] - 1, features.shape[2] - 1], contours)
            return contours.clamp(min=0).minimum(STRIDE * last_cell)

        initial = limited(centres[:, None] + INITIAL_GAIN * STRIDE * offsets)
        stages = [initial, limited(self.deformation(features, centres, initial, counts))]
        contours = stages[-1].detach()
        for refiner in self.refiners:
            contours = refiner(sample_features(features, contours, counts), contours)
            stages.append(contours)
        return stages


def find_peaks(heat: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, labels and cells (x, y) of each image's `most` highest 3x3 maxima, best first."""
    peaks = (heat * (heat == F.max_pool2d(heat, 3, stride=1, padding=1))).flatten(1)
    scores, positions = peaks.topk(min(most, peaks.shape[1]))
    labels, rows, columns = torch.unravel_index(positions, heat.shape[1:])
    return scores, labels, torch.stack([columns, rows], dim=-1)


def suppress(contours: Tensor, labels: Tensor, max_iou: float) -> list[int]:
    """Per-class NMS on the boxes of contours that are sorted best first. Gives the indices that stay."""
    low = contours.amin(dim=1)
    high = contours.amax(dim=1)
    areas = (high - low).prod(dim=1)
    shared = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0).prod(dim=2)
    overlapping = shared > max_iou * (areas[:, None] + areas - shared)
    clashes = (overlapping & (labels[:, None] == labels)).tolist()
    kept: list[int] = []
    for index, row in enumerate(clashes):
        if not any(row[better] for better in kept):
            kept.append(index)
    return kept


def heat_targets(shape: torch.Size, images: Tensor, labels: Tensor, cells: Tensor, radii: Tensor) -> Tensor:
    """Heat maps of `shape` (images, classes, H, W), with a Gaussian of height 1 at each object's cell."""
    count, classes, height, width = shape
    radii = radii[:, None]

    def profile(length: int, centres: Tensor) -> Tensor:
        distance = torch.arange(length, device=cells.device) - centres[:, None]
        return torch.exp(-0.5 * (distance / ((2 * radii + 1) / 6)) ** 2) * (distance.abs() <= radii)

    gaussians = profile(height, cells[:, 1])[:, :, None] * profile(width, cells[:, 0])[:, None, :]
    planes = (images * classes + labels)[:, None, None].expand_as(gaussians)
    return gaussians.new_zeros(count * classes, height, width).scatter_reduce_(0, planes, gaussians, "amax").view(shape)


def focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """CenterNet's focal loss, summed over all cells."""
    probability = logits.sigmoid().clamp(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
    at_peaks = (1 - probability) ** 2 * probability.log()
    elsewhere = (1 - heat) ** 4 * probability**2 * (1 - probability).log()
    return -torch.where(heat == 1, at_peaks, elsewhere).sum()


def contour_loss(contours: Tensor, targets: Tensor) -> Tensor:
    """Each contour's mean smooth-L1 distance from its target, vertex by vertex."""
    return F.smooth_l1_loss(contours, targets, reduction="none").mean(dim=(1, 2)).sum()


def dynamic_matching_loss(before: Tensor, after: Tensor, targets: Tensor, keys: Tensor, images: Tensor) -> Tensor:
    """Pulls each vertex to the outline, and a vertex to each key vertex. `before` is matched, and `after` is moved.

    Key vertices are averaged within an image, not over the batch, so that splitting a batch changes nothing.
    """
    shares = torch.arange(INTERPOLATION, device=targets.device)[:, None] / INTERPOLATION
    outline = torch.lerp(targets[:, :, None], targets.roll(-1, dims=1)[:, :, None], shares).flatten(1, 2)
    to_outline = contour_loss(after, outline.take_along_dim(_nearest(before, outline), dim=1))

    pulled = after.take_along_dim(_nearest(targets, before), dim=1)
    key_errors = (F.smooth_l1_loss(pulled, targets, reduction="none").sum(dim=2) * keys).sum(dim=1)
    same_image = images[:, None] == images
    image_objects = same_image.sum(dim=1)
    image_keys = (same_image * keys.sum(dim=1)).sum(dim=1)
    to_keys = (key_errors * image_objects / (2 * image_keys + 1)).sum()
    return (to_outline + to_keys) / 2


@torch.no_grad()
def _nearest(points: Tensor, candidates: Tensor) -> Tensor:
    """The index (objects, points, 1) of the candidate nearest to each point."""
    dx = points[:, :, None, 0] - candidates[:, None, :, 0]
    dy = points[:, :, None, 1] - candidates[:, None, :, 1]
    return dx.square_().add_(dy.square_()).argmin(dim=2, keepdim=True)
