import pytest
import torch

from zerotrain.errors import InputError
from zerotrain.recipes.e2ec import E2EC, SyntheticContours
from zerotrain.recipes.e2ec.heads import Refiner, sample_features
from zerotrain.recipes.e2ec.model import find_peaks, suppress

SCENES = SyntheticContours(length=200)


def tiny(**changes):
    torch.manual_seed(0)
    return E2EC(**{"classes": 3, "widths": [4] * 6, "head_width": 8, "refiner_width": 4, "vertices": 16} | changes)


@pytest.fixture(scope="module")
def batch_with():
    """`batch_with(2, 0)` holds a scene with two objects and an empty one."""
    scenes = {len(scene["targets"]["labels"]): scene for scene in SCENES}
    return lambda *counts: SCENES.collate([scenes[count] for count in counts])


def modules_with_gradient(model, loss):
    model.zero_grad()
    loss.backward(retain_graph=True)
    names = [name.split(".") for name, value in model.named_parameters() if value.grad is not None and value.grad.any()]
    return {".".join(name[: 2 if name[0] == "refiners" else 1]) for name in names} - {"backbone", "neck"}


def test_parameter_count_is_the_published_one_less_the_unused_shortcuts():
    with torch.device("meta"):
        model = E2EC()
    assert sum(value.numel() for value in model.parameters()) == 29_270_134 - 41_728
    parts = (model.backbone, model.neck, model.deformation, model.refiners[0])
    counts = [sum(value.numel() for value in part.parameters()) for part in parts]
    assert counts == [15_270_832 - 41_728, 3_940_336, 4_522_560, 1_718_210]


@pytest.mark.parametrize("deformable", [True, False])
def test_no_objects_means_the_same_calls_and_a_finite_loss(batch_with, deformable):
    model = tiny(dml_start_epoch=0, deformable=deformable)
    calls = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    model(batch_with(1, 2))
    expected = calls[:]
    calls[:] = []

    losses = model(batch_with(0, 0))
    assert calls == expected
    assert [name for name, loss in losses.items() if loss != 0] == ["loss_heat"]
    sum(losses.values()).backward()
    assert all(value.grad.isfinite().all() for value in model.parameters())
    assert all(value.isfinite().all() for value in model.buffers())

    for model.min_score, found in ((0.0, True), (1.0, False)):
        calls.clear()
        assert bool(len(model.eval().predict(batch_with(1))[0]["scores"])) == found
        assert calls == expected[1:]


def test_splitting_a_batch_does_not_change_its_losses(batch_with):
    model = tiny(dml_start_epoch=0).eval()
    whole = batch_with(0, 1, 2, 3)
    parts = [batch_with(0), batch_with(1, 2), batch_with(3)]
    shares = [model.loss_weight(part) / model.loss_weight(whole) for part in parts]
    assert shares == [1 / 7, 3 / 7, 3 / 7]
    split = [model(part) for part in parts]
    for name, loss in model(whole).items():
        torch.testing.assert_close(loss, sum(share * part[name] for share, part in zip(shares, split, strict=True)))


def test_each_loss_reaches_the_stages_that_it_should(batch_with):
    model = tiny(dml_start_epoch=0)
    reached = {name: modules_with_gradient(model, loss) for name, loss in model(batch_with(2, 3)).items()}
    assert reached == {
        "loss_heat": {"heat_head"},
        "loss_initial": {"contour_head"},
        "loss_coarse": {"deformation", "contour_head"},
        "loss_refine": {"refiners.0", "refiners.1"},
        "loss_final": {"refiners.0", "refiners.1", "refiners.2"},
    }


def test_loss_weights_and_the_start_of_dynamic_matching(batch_with):
    batch = batch_with(2, 3)
    scheduled = tiny(dml_start_epoch=2)
    plain = tiny(dml=False)
    final = []
    for epoch in (1, 2):
        scheduled.set_epoch(epoch)
        final.append(scheduled(batch)["loss_final"].item())
    assert final[0] == 0 < final[1] != pytest.approx(plain(batch)["loss_final"].item(), rel=0.05)

    # With no offsets anywhere, every stage's contour is its centre.
    for value in plain.parameters():
        torch.nn.init.zeros_(value)
    error = torch.nn.functional.smooth_l1_loss(
        4.0 * batch["cells"][:, None].expand(-1, 16, -1), batch["contours"][:, ::8]
    )
    assert [(loss / error).item() for loss in plain(batch).values()][1:] == pytest.approx([0.1, 0.1, 2 / 3, 1 / 3])


@pytest.mark.parametrize("half_weights", [False, True])
def test_half_precision_keeps_losses_and_contours_in_fp32(batch_with, half_weights):
    model = tiny(dml_start_epoch=0).eval()
    batch = batch_with(2, 3)
    expected = model(batch)
    model.to(torch.bfloat16 if half_weights else torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(batch), expected, rtol=0.01, atol=0)
        assert model.predict(batch)[0]["contours"].dtype == torch.float32


def test_predictions_are_in_the_original_images_pixels(batch_with):
    model = tiny(max_detections=1).eval()
    batch = batch_with(1)
    for value in model.parameters():
        torch.nn.init.zeros_(value)
    heat = torch.full((1, 3, 16, 16), -9.0)
    heat[0, 2, 3, 5] = 0
    model.heat_head.register_forward_hook(lambda *_: heat)
    torch.nn.init.constant_(model.contour_head[-1].bias, 0.1)
    torch.nn.init.constant_(model.deformation.offsets[-1].bias, 0.5)
    for refiner in model.refiners:
        torch.nn.init.constant_(refiner.offsets[-1].bias, 1)
    batch |= {"origin": torch.tensor([[128.0, 0]]), "pixel_size": torch.tensor([[-2.0, 2]])}
    (found,) = model.predict(batch | {"size": torch.tensor([[128.0, 50]])})
    # The cell (5, 3) is the pixel (20, 12); the stages add 4, 8 and 3; y = 54 is then cut to the image.
    assert (found["labels"].tolist(), found["scores"].tolist()) == ([2], [0.5])
    torch.testing.assert_close(found["contours"], torch.tensor([128 - 2 * 35.0, 50]).expand(1, 16, 2))


def test_features_are_read_from_each_objects_own_image():
    features = torch.arange(3 * 2 * 4.0).view(3, 1, 2, 4)
    points = torch.tensor([[[2.0, 2], [8, 6]], [[14, 2], [2, 4]]])
    assert sample_features(features, points, [1, 0, 1]).tolist() == [[[0, 5.5]], [[19, 18]]]


def test_a_refiner_ignores_where_the_contour_starts_and_lies():
    torch.manual_seed(0)
    refiner = Refiner(3, 8).double()
    sampled = torch.randn(2, 3, 32)
    contours = 20 * torch.randn(2, 32, 2).double()
    offsets = refiner(sampled, contours) - contours
    moved = contours.roll(5, dims=1) + 100
    assert offsets.std(dim=1).min() > 1e-6
    torch.testing.assert_close(refiner(sampled.roll(5, dims=2), moved) - moved, offsets.roll(5, 1), rtol=0, atol=1e-9)


def test_peaks_hide_their_neighbours_of_the_same_class():
    heat = torch.zeros(1, 2, 3, 5)
    heat[0, 0, 1, 1] = 1
    heat[0, 0, 2, 2] = 0.75
    heat[0, 0, 0, 4] = 0.25
    heat[0, 1, 2, 2] = 0.5
    scores, labels, cells = find_peaks(heat, most=3)
    assert (scores.tolist(), labels.tolist()) == ([[1, 0.5, 0.25]], [[0, 1, 0]])
    assert cells.tolist() == [[[1, 1], [2, 2], [4, 0]]]


def test_suppression_is_greedy_and_per_class():
    boxes = torch.tensor([[[left, 0], [left + 10, 10]] for left in (0.0, 1, 2, 0)])
    assert suppress(boxes, torch.tensor([0, 0, 0, 1]), max_iou=0.7) == [0, 2, 3]


def test_bad_settings_are_refused(batch_with):
    with pytest.raises(InputError, match=r"Set model\.classes=3"):
        tiny(classes=80)(batch_with(1))
    with pytest.raises(InputError, match=r"model\.vertices"):
        tiny(vertices=100)
    with pytest.raises(InputError, match=r"model\.widths"):
        tiny(widths=[4, 4])


def test_what_is_found_in_a_picture_does_not_depend_on_the_sizes_of_its_batch():
    model = tiny(min_score=0.0, max_detections=3).eval()
    samples = [SyntheticContours(size=size)[0] for size in (32, 64)]
    with torch.no_grad():
        alone = [model.predict(SCENES.collate([sample]))[0] for sample in samples]
        torch.testing.assert_close(model.predict(SCENES.collate(samples)), alone)
