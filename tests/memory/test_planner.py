import dataclasses

import pytest
import torch
import torch._dynamo  # Each probe would otherwise import it anew, as no `warm_up` runs here.

from tests.memory.models import Stack, values
from zerotrain.config.read.resolving import check_config
from zerotrain.errors import InputError
from zerotrain.memory.planner import MARGIN, Room, given_keys, make_plan


def plan_for(settings, ranks=2, on_gpu=False):
    config = check_config(settings)
    return make_plan(config, given_keys(config), ranks, on_gpu)


def picks(plan):
    """What is recommended as the budget falls through every choice's peak."""
    budgets = sorted({int(choice.memory.peak * MARGIN) + 1 for choice in plan.allowed}, reverse=True)
    return [dataclasses.replace(plan, budget=budget).recommended for budget in budgets]


def test_with_room_to_spare_nothing_is_recomputed_or_split():
    plan = plan_for(values(engine=dict(memory="1TiB")))
    assert plan.recommended.describe() == "zero=0, offload='none', recompute=[], accumulate=1"
    assert not plan.probe.is_real


@pytest.mark.parametrize(("inner", "word"), [("norm", "BatchNorm"), ("dropout", "dropout")])
def test_the_result_changes_only_when_nothing_else_fits(inner, word):
    plan = plan_for(values(rows=4096, inner=inner))
    least_unsplit = min(choice.memory.peak for choice in plan.allowed if choice.micro_batch == 4)
    split = [choice for choice in picks(plan) if choice.engine.accumulate > 1]
    assert split and all(word in choice.change and choice.memory.peak < least_unsplit for choice in split)
    assert any(choice.engine.recompute and not choice.change for choice in picks(plan))


def test_a_harmless_split_comes_before_recomputation():
    first_saving = next(choice for choice in picks(plan_for(values(rows=4096))) if choice.memory.activations < 130e6)
    assert (first_saving.engine.accumulate, first_saving.engine.recompute, first_saving.change) == (2, [], None)


def test_the_disk_is_the_last_exact_lever():
    plan = plan_for(values(rows=4096, inner="dropout", engine=dict(offload_path="scratch")))
    exact = [choice for choice in picks(plan) if not choice.change]
    in_memory = [choice for choice in plan.allowed if not (choice.change or choice.engine.uses_files)]
    on_disk = [choice for choice in exact if choice.engine.uses_files]
    assert on_disk and exact[-len(on_disk) :] == on_disk
    assert max(choice.memory.peak for choice in on_disk) < min(choice.memory.peak for choice in in_memory)
    assert not any(choice.memory.disk or choice.memory.moved for choice in in_memory)


def test_the_disk_the_host_and_a_steps_traffic_are_counted():
    engine = dict(zero=3, accumulate=1, recompute=[], offload_path="scratch", memory="1MiB")
    plan = plan_for(values(engine=engine), on_gpu=True)
    per_rank = plan.probe.parameters.trainable / 2
    found = {
        (choice.engine.offload, choice.engine.uses_files): (
            choice.memory.disk / per_rank,
            choice.memory.moved / per_rank,
        )
        for choice in plan.allowed
    }
    # Two gathers, the gradient's write and its two reads, and the weights and both moments in and out.
    assert found["all", True] == pytest.approx((16, 2 * 4 + 3 * 4 + 2 * 12), rel=0.01)
    assert found["optimizer", True] == pytest.approx((8, 16), rel=0.01)
    assert found["all", False] == pytest.approx((0, 16), rel=0.01)
    on_host, on_disk = (choice for choice in plan.allowed if choice.engine.offload == "all")
    assert on_host.settings["offload_path"] is None and on_host.memory.host == pytest.approx(16 * per_rank, rel=0.01)

    config = check_config(values(engine=engine))
    cramped = make_plan(config, given_keys(config), 2, True, Room(disk=on_disk.memory.disk - 1))
    assert [choice.engine for choice in cramped.choices if choice.lacks_room] == [on_disk.engine]


def test_what_the_user_set_stays():
    plan = plan_for(values(engine=dict(zero=1, recompute=[], memory="1MiB")))
    assert {(choice.engine.zero, *choice.engine.recompute) for choice in plan.allowed} == {(1,)}
    assert plan.recommended is None
    assert "engine.zero, engine.recompute" in plan.shortfall()
    assert dataclasses.replace(plan, budget=plan.least_budget).recommended


@pytest.mark.slow
@pytest.mark.ci
def test_a_chunk_of_logits_does_not_grow_and_eight_bits_are_only_suggested():
    def plan_with(batch, bits=32, width=256):
        data = dict(train=dict(type="synthetic_tokens", length=32), batch_size_per_rank=batch)
        engine = dict(backend="torch", accumulate=1, recompute=[], memory="1MiB")
        model = dict(type="gpt", layers=1, width=width, vocabulary=50_000)
        return plan_for(
            values() | dict(model=model, data=data, engine=engine, optimizer=dict(state_bits=bits)), ranks=1
        )

    small = plan_with(4)
    large = plan_with(16)
    rounded = plan_with(4, bits=8)
    all_logits = 12 * 32 * 50_000 * 4
    assert 0 < large.leanest.memory.activations - small.leanest.memory.activations < all_logits / 4
    assert rounded.leanest.memory.state.optimizer / small.leanest.memory.state.optimizer == pytest.approx(
        2.125 / 8, 0.01
    )
    # The hint weighs the moments against a peak that counts this process, which is large after many tests.
    wide = plan_with(4, width=2048)
    wide_rounded = plan_with(4, bits=8, width=2048)
    assert "state_bits=8" in wide.shortfall() and "state_bits" not in wide_rounded.shortfall()


def test_modules_with_side_effects_are_not_recomputed():
    plan = plan_for(values(inner="counter"))
    recomputed = {name for layout in plan.probe.layouts for name in layout.recompute.modules}
    assert recomputed.isdisjoint({f"blocks.{i}{part}" for i in range(4) for part in ("", ".1")})


def test_a_real_probe_agrees_with_a_fake_one():
    fake, real = (plan_for(values(rows=4096, picks_rows=picks_rows)) for picks_rows in (False, True))
    assert real.probe.is_real and real.probe.trace.samples == 1
    assert real.recommended.memory.activations == pytest.approx(fake.recommended.memory.activations, rel=0.03)
    assert "ZeRO will not help" in real.sharding_note()


def test_a_real_probe_does_not_allocate_a_large_model():
    settings = values(rows=1, layers=24, width=512, picks_rows=True)
    settings["data"]["train"]["width"] = 512
    small = plan_for(values(picks_rows=True))
    large = plan_for(settings, ranks=8)
    assert large.probe.is_real and large.probe.parameters.trainable > 100e6
    assert large.probe.process_bytes < small.probe.process_bytes + 50e6
    assert large.sharding_note() is None


def test_offload_is_the_last_resort_on_a_gpu_and_none_on_a_cpu():
    settings = values(rows=1, batch=1, layers=8, width=4096, engine=dict(backend="deepspeed"))
    settings["data"]["train"]["width"] = 4096
    order = [(choice.engine.zero, choice.engine.offload) for choice in picks(plan_for(settings, 8, on_gpu=True))]
    assert order[0] == (0, "none") and order[-1] == (3, "all")
    assert {choice.engine.offload for choice in plan_for(settings, 8).choices} == {"none"}


def test_a_constructor_that_needs_real_weights_gets_them():
    plan = plan_for(values() | dict(model=dict(type="tests.memory.models:reads_its_weights")))
    assert plan.probe.parameters.trainable == sum(parameter.numel() for parameter in Stack().parameters())


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("steps", "is_thawed"), [(24, False), (25, True)])
def test_a_part_that_the_run_will_thaw_is_planned_as_training(steps, is_thawed):
    late = values() | dict(model=dict(type="tests.memory.models:ThawedLate"), train=dict(steps=steps))
    ours, whole = (plan_for(settings).choices[0].memory for settings in (late, values()))
    assert ours.state.weights == whole.state.weights
    assert ours.state.gradients == whole.state.gradients // (1 if is_thawed else 4)
    assert ours.state.optimizer == whole.state.optimizer // (1 if is_thawed else 4)
    assert (ours.activations == whole.activations) == is_thawed


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_average_and_a_background_save_raise_the_peak_where_they_lie(on_gpu):
    settings = values(rows=4096, engine=dict(backend="deepspeed", recompute=[], accumulate=1))
    more = settings | dict(ema=dict(decay=0.9), checkpoint=dict(background=True))
    share = 4 * sum(parameter.numel() for parameter in Stack().parameters()) // 2
    plans = plan_for(settings, on_gpu=on_gpu), plan_for(more, on_gpu=on_gpu)
    for plain, ours in zip(*(plan.choices for plan in plans), strict=True):
        # The weights, Adam's two moments and the average.
        assert (plain.memory.save_copy, ours.memory.save_copy) == (0, 4 * share)
        grown = (ours.memory.peak - ours.memory.process) - (plain.memory.peak - plain.memory.process)
        assert grown == pytest.approx(share * (ours.engine.offload == "none") if on_gpu else 5 * share, abs=1)


@pytest.mark.slow
@pytest.mark.ci
def test_a_rank_whose_run_holds_the_weights_with_most_state_sets_the_peak():
    adam = dict(match=["blocks.0.*"], optimizer=dict(type="adam"))
    settings = values(rows=4096, engine=dict(backend="deepspeed", zero=1, offload="none", recompute=[], accumulate=1))
    lopsided, even = (
        plan_for(settings | dict(optimizer=optimizer), ranks=4, on_gpu=True).recommended.memory
        for optimizer in (dict(type="sgd", groups=[adam]), dict(type="adam"))
    )
    assert 4 * lopsided.state.optimizer == even.state.optimizer and lopsided.peak == even.peak


def test_a_built_model_is_left_as_it_was():
    model = Stack(inner="norm", picks_rows=True)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    plan_for(values() | dict(model=model))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (values(engine=dict(recompute=["nothing"])), "matches nothing"),
        (values(engine=dict(accumulate=5)), "more than the 4 samples"),
        (values(engine=dict(offload="optimizer")), 'offload="all"'),
        (values(depth=3), "Unknown key model.depth"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        plan_for(settings)
