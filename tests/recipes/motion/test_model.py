from dataclasses import replace

import pytest
import torch
from torch import nn

from zerotrain.errors import InputError
from zerotrain.recipes.motion import MotionTransformer, SyntheticMotion
from zerotrain.recipes.motion.layers import Layer
from zerotrain.recipes.motion.views import Sample, collate

SCENES = SyntheticMotion(scenes=8)
NO_TARGETS = Sample("empty", [])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return MotionTransformer(width=16, depth=1)


def total(losses):
    return sum(value for key, value in losses.items() if "loss" in key)


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(("steps", "count"), [(30, 2_208_989), (80, 2_208_989 + 100 * 129)])
def test_the_parameter_count(steps, count):
    assert sum(parameter.numel() for parameter in MotionTransformer(steps).parameters()) == count


@pytest.mark.parametrize("decoder", [False, True])
def test_a_layer_equals_torchs_own(decoder):
    torch.manual_seed(0)
    ours = Layer(8, 2, decoder)
    kind = nn.TransformerDecoderLayer if decoder else nn.TransformerEncoderLayer
    theirs = kind(8, 2, 16, dropout=0, batch_first=True, norm_first=True)
    theirs.linear1, _, theirs.linear2 = ours.feed_forward
    pairs = [(ours.self_attention, theirs.self_attn)]
    if decoder:
        pairs.append((ours.cross_attention, theirs.multihead_attn))
    for mine, other in pairs:
        other.in_proj_weight.data = torch.cat([mine.query.weight, mine.key.weight, mine.value.weight])
        other.in_proj_bias.data = torch.cat([mine.query.bias, mine.key.bias, mine.value.bias])
        other.out_proj = mine.output

    memory = torch.randn(2, 5, 8)
    valid = torch.arange(5) < torch.tensor([[3], [5]])
    if decoder:
        tokens = torch.randn(6, 4, 8)  # three agents share each memory
        expected = theirs(
            tokens, memory.repeat_interleave(3, 0), memory_key_padding_mask=~valid.repeat_interleave(3, 0)
        )
        torch.testing.assert_close(ours(tokens, memory, valid), expected)
    else:
        torch.testing.assert_close(ours(memory, None, valid), theirs(memory, src_key_padding_mask=~valid))


def test_a_forecast_is_six_scored_paths_and_uses_history_map_and_neighbours(model):
    batch = collate([SCENES[0]])
    before = model.predict(batch)
    assert before["trajectories"].shape == (len(SCENES[0].views), 6, 80, 2)
    torch.testing.assert_close(before["scores"].sum(dim=1), torch.ones(len(SCENES[0].views)))
    for key, entry in [("history", 0), ("history", 1), ("position", 1), ("lanes", 0)]:
        changed = batch | {key: batch[key].clone()}
        changed[key][:, entry] += 5
        assert (model.predict(changed)["trajectories"] - before["trajectories"]).abs().max() > 1e-3, key


def test_a_forecast_does_not_see_the_future(model):
    batch = collate([SCENES[0]])
    blind = {key: value for key, value in batch.items() if not key.startswith("future")}
    torch.testing.assert_close(model.predict(blind), model.predict(batch))


def test_splitting_a_batch_changes_neither_gradient_nor_miss_rate(model):
    """The parts are padded differently, and have different numbers of targets."""
    view = SCENES[2].views[0]
    lonely = view | {key: view[key][:1] for key in ("history", "position", "agent_valid", "lanes", "lane_valid")}
    unknown = view | {"future_valid": view["future_valid"] & False}
    on_course = view | {"future": model.predict(collate([SCENES[2]]))["trajectories"][0, 0].detach().numpy()}
    parts = [[SCENES[0], SCENES[1]], [replace(SCENES[2], views=[lonely])], [Sample("", [unknown, on_course])]]
    parts.append([NO_TARGETS])
    whole = collate([sample for part in parts for sample in part])
    shares = [model.loss_weight(collate(part)) / model.loss_weight(whole) for part in parts]
    results = [model(collate(part)) for part in parts]
    mixed = {key: sum(share * one[key] for share, one in zip(shares, results, strict=True)) for key in results[0]}
    assert 0 < mixed["miss_rate"] < 1
    torch.testing.assert_close(mixed, model(whole), atol=1e-4, rtol=1e-4)
    expected = gradient(model, total(model(whole)))
    assert (gradient(model, total(mixed)) - expected).norm() < 1e-3 * expected.norm()


def test_a_rank_without_targets_calls_the_same_modules_and_gives_zero_gradients(model):
    calls = []
    for name, module in list(model.named_modules())[1:]:
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    model(collate([SCENES[0]]))
    usual = calls.copy()
    empty = collate([NO_TARGETS])
    losses = model(empty)
    model.predict(empty)
    assert calls == usual * 3
    assert model.loss_weight(empty) == 0
    assert not any(losses.values())
    assert not gradient(model, total(losses)).any()


@pytest.mark.parametrize("half_weights", [False, True])
def test_paths_and_losses_stay_in_fp32_under_autocast(model, half_weights):
    batch = collate([SCENES[0]])
    exact = model(batch)
    with torch.autocast("cpu", torch.bfloat16):
        result = model.to(torch.bfloat16 if half_weights else torch.float32)(batch)
        assert model.predict(batch)["trajectories"].dtype == torch.float32
    torch.testing.assert_close(result["min_fde"], exact["min_fde"], rtol=0.05, atol=0)
    assert gradient(model, total(result)).isfinite().all()


def test_a_shorter_forecast_is_trained_on_its_own_steps():
    model = MotionTransformer(future_steps=30, width=16, depth=1)
    batch = collate([SCENES[0]])
    before = model(batch)
    batch["future"][:, 30:] += 100
    torch.testing.assert_close(model(batch), before)
    batch["future_valid"][:, :30] = False
    assert model.loss_weight(batch) == 0


@pytest.mark.parametrize(
    "setting", [dict(future_steps=81), dict(modes=0), dict(width=9), dict(heads=0), dict(classification_weight=-1)]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=f"model.{next(iter(setting))} is"):
        MotionTransformer(**setting)
