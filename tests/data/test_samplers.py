"""`data.sampler`."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from tests.data.mine import growing, own, steps_of, taken
from tests.project import BASE, assert_same_weights, one_message
from tests.toy import Points
from zerotrain.config.read.resolving import check_config, override
from zerotrain.data.samplers import ClassBalanced, GroupedBySize, Weighted
from zerotrain.errors import InputError
from zerotrain.training.job.building import open_source

SEEDS = st.integers(0, 2**32 - 1)


def source_of(sampler, count=30):
    return open_source(check_config(override(BASE, {"data.sampler": sampler})), Points(count), 1, 0)


def indices(source, steps, first=0):
    with source.batches(6 * first, steps) as batches:
        return [index for (micro_batch,) in batches for index in micro_batch.batch["index"].tolist()]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any), SEEDS)
def test_weighted_draws_in_proportion(weights, seed):
    drawn = Weighted(weights, samples=20_000)(weights, 0, seed)
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=len(weights)) / 20_000, np.divide(weights, sum(weights)), atol=0.02
    )
    once = Weighted(weights, samples=np.count_nonzero(weights), replacement=False)(weights, 0, seed)
    assert sorted(once) == np.flatnonzero(weights).tolist()


@given(st.lists(st.sampled_from([["car"], ["car", "car"], ["bus"], [], "van"]), min_size=1).filter(any), SEEDS)
def test_class_balanced_gives_each_class_the_same_share(classes, seed):
    drawn = ClassBalanced(classes)(classes, 0, seed)
    shares = Counter(classes[i] if classes[i] == "van" else classes[i][0] for i in drawn)
    assert len(set(shares.values())) == 1 and 0 <= len(drawn) - sum(map(bool, classes)) < len(shares)


def test_class_balanced_on_a_worked_example():
    # Six frames show cars and two of them cyclists, so each class has (6 + 2) / 2 draws.
    classes = [{"car"}] * 4 + [{"car", "cyclist"}] * 2
    counts = sum(np.bincount(ClassBalanced(classes)(classes, epoch, 0), minlength=6) for epoch in range(900)) / 900
    np.testing.assert_allclose(counts, [4 / 6] * 4 + [4 / 6 + 2] * 2, atol=0.05)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=40), st.integers(1, 8), SEEDS)
def test_grouped_steps_cover_the_set_and_their_sizes_do_not_interleave(sizes, batch_size, seed):
    order = GroupedBySize(batch_size, sizes)(sizes, 0, seed)
    assert set(order) == set(range(len(sizes))) and len(order) == -(-len(sizes) // batch_size) * batch_size
    steps = sorted(sorted(step) for step in np.take(sizes, order).reshape(-1, batch_size).tolist())
    assert all(lower[-1] <= upper[0] for lower, upper in itertools.pairwise(steps))


@pytest.mark.parametrize(
    "sampler",
    [
        dict(type="weighted", weights=list(range(30)), samples=20),
        dict(type="class_balanced", classes=[f"class {i % 7 % 3}" for i in range(30)], samples=20),
        dict(type="grouped_by_size", sizes=[i * 7 % 11 for i in range(30)]),
    ],
    ids=lambda sampler: sampler["type"],
)
def test_the_same_steps_on_any_rank_count_and_after_a_resume(project, sampler):
    project.configure({"model": own("Noting"), "data.sampler": sampler, "train.steps": 8})
    project.train(into="whole")
    whole = steps_of(taken(project.folder))
    project.train("--steps", 3, "--nproc", 2, "--cfg-options", "data.workers=1")
    first = steps_of(taken(project.folder))
    project.train("--resume", "--nproc", 3)
    assert first + steps_of(taken(project.folder)) == whole and len(set(map(tuple, whole))) == 8
    assert_same_weights(project.weights(), project.weights("whole"), 1e-5)


def test_epochs_may_differ_in_length(project):
    project.configure({"model": own("Noting"), "data.sampler": own("growing"), "checkpoint.every_epochs": 2})
    project.train("--epochs", 2)
    project.train("--epochs", 4, "--resume")
    expected = np.concatenate([growing(range(30), epoch, 0) for epoch in range(5)])[:36].reshape(6, 6).tolist()
    assert steps_of(taken(project.folder)) == expected
    assert [record["epoch"] for record in project.records()] == [0, 1, 2, 2, 3, 3] and project.saved() == [2, 6]


TORCHS = {
    "own generator": lambda: data.WeightedRandomSampler(range(30), 10, generator=torch.Generator().manual_seed(4)),
    "distributed": lambda: data.DistributedSampler(range(30), 1, 0, seed=9),
    "batches": lambda: data.BatchSampler(data.DistributedSampler(range(15), 1, 0), 6, drop_last=True),
    "sequential": lambda: data.SequentialSampler(range(7)),
}


@pytest.mark.parametrize("kind", TORCHS)
def test_a_torch_sampler_gives_a_plain_loops_order_also_after_a_resume(kind):
    sampler, plain = TORCHS[kind](), []
    for epoch in range(9):
        getattr(getattr(sampler, "sampler", sampler), "set_epoch", int)(epoch)
        plain += np.ravel(list(sampler)).tolist()
    assert indices(source_of(TORCHS[kind]()), 9) == plain[:54]
    assert indices(source_of(TORCHS[kind]()), 2, first=7) == plain[42:54]


def test_one_ranks_distributed_sampler_is_widened_and_the_global_generator_is_seeded():
    assert indices(source_of(data.DistributedSampler(range(30), 2, 1)), 9) == indices(source_of(None), 9)
    order = indices(source_of(data.RandomSampler(range(30))), 10)
    assert indices(source_of(data.RandomSampler(range(30))), 5, first=5) == order[30:] != order[:30]


def test_a_sample_that_is_drawn_twice_is_augmented_twice():
    with source_of(lambda dataset, epoch, seed: [4] * 6).batches(0, 1) as batches:
        assert len(next(batches)[0].batch["x"].unique(dim=0)) == 6


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (lambda dataset, epoch, seed: [0, 30], "gave the index 30, and data.train has 30 samples"),
        (lambda dataset, epoch, seed: [-1], "gave the index -1"),
        (lambda dataset, epoch, seed: [], "gave no indices"),
        (lambda dataset, epoch, seed: [0.5], "other than whole numbers"),
        (lambda dataset, epoch, seed: None, "must return the indices"),
        (lambda dataset, epoch, seed: itertools.repeat(0), "over 10,000,000 indices"),
        (lambda dataset, epoch, seed: np.random.default_rng().permutation(30), "two different orders"),
        (lambda dataset: [0], r"be called as sampler\(dataset, epoch, seed\)"),
        (data.BatchSampler(range(30), 4, True), "makes batches of 4"),
        (dict(type="weighted"), r"a method sample_weight\(index\)"),
        (dict(type="weighted", weights=[1] * 29), "an entry for each of 30 samples"),
        (dict(type="weighted", weights=[1] * 29 + [float("nan")]), "That of sample 29 is nan"),
        (dict(type="weighted", weights=[0] * 30), "0 have a weight above 0"),
        (dict(type="class_balanced", classes=[[]] * 30), "no sample of data.train shows any"),
    ],
)
def test_a_bad_sampler_is_refused_by_name(sampler, words):
    with pytest.raises(InputError, match=words):
        source_of(sampler)


def by_rank(dataset, epoch, seed):
    return range(torch.distributed.get_rank(), 30, 2)


def failing_later(dataset, epoch, seed):
    return range(12 - 12 * epoch)


def test_ranks_that_disagree_and_a_later_fault_stop_all_ranks(project):
    project.configure({"data.sampler": dict(type=f"{__name__}:by_rank")})
    one_message(project.train("--nproc", 2, ok=False), "gives the ranks different orders")
    project.configure({"data.sampler": dict(type=f"{__name__}:failing_later")})
    one_message(project.train("--nproc", 2, ok=False), "in epoch 1, gave no indices")
    assert project.saved() == [2]
