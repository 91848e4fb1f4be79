"""Map-style data sets that follow the epoch, that a hook changes, or that own a random generator."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from tests.data.mine import own, row, steps_of, taken
from tests.data.ranks_in_one_process import Reading
from tests.project import toy
from zerotrain.errors import InputError

HOOKS = [toy("Act", at=99, action="stop")]
MODULES_GENERATOR = np.random.default_rng(0)


class Numbers:
    def __init__(self, count=8, first=0):
        self.values = list(range(first, first + count))
        self.shift = 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"index": int(self.values[index]) + self.shift}


class Sliding(Numbers):
    """Each call builds on the last, so one that is missed or repeated shows."""

    def set_epoch(self, epoch):
        self.shift += 100 * epoch


def by_plain_loop(dataset, inner, count):
    found = []
    for epoch in range(count):
        for part in inner:
            part.set_epoch(epoch)
        found += [dataset[index]["index"] for index in range(len(dataset))]
    return found[:count]


def bare():
    return (inner := Sliding()), [inner]


def shorter_than_a_step():
    return (inner := Sliding(2)), [inner]


def wrapped():
    first = Sliding(5)
    second = Sliding(9, 20)
    return ConcatDataset([Subset(first, [0, 1]), Subset(first, [4]), Numbers(2, 50), second]), [first, second]


class Resized(Numbers):
    def set_epoch(self, epoch):
        self.values = list(range(100 * epoch, 100 * epoch + (4, 9, 2)[epoch % 3]))


def resized():
    return (inner := Resized()), [inner]


@pytest.mark.parametrize("make", [bare, shorter_than_a_step, wrapped, resized])
@pytest.mark.parametrize(("ranks", "workers", "first"), [(1, 0, 0), (2, 0, 3), (1, 2, 2)])
def test_each_sample_is_read_in_its_own_epoch(make, ranks, workers, first):
    reading = Reading(lambda: make()[0], ranks, first, data__shuffle=False, data__workers=workers, engine__accumulate=2)
    assert reading.values(5 - first) == by_plain_loop(*make(), 30)[6 * first :]


class Focused(Numbers):
    def set_epoch(self, epoch):
        self.focus = epoch

    def sample_weight(self, index):
        return float(index == self.focus)


@pytest.mark.parametrize("first", [0, 3])
def test_a_sampler_sees_the_data_set_as_its_epoch_does(first):
    reading = Reading(Focused, first=first, data__sampler=dict(type="weighted"))
    assert reading.values(4 - first) == ([0] * 8 + [1] * 8 + [2] * 8)[6 * first :]


def assigned(dataset, step):
    dataset.shift = 1000 * step


def written_into(dataset, step):
    for index in range(len(dataset)):
        dataset.values[index] += 1000


@pytest.mark.parametrize(
    ("change", "container"),
    [(assigned, list), (written_into, list), (written_into, np.array), (written_into, torch.tensor)],
)
def test_workers_see_what_a_hook_changes(change, container):
    inner = Numbers(200)
    inner.values = container(inner.values)
    reading = Reading(lambda: Subset(inner, range(99)), data__shuffle=False, data__workers=1, hooks=HOOKS)
    found = reading.values(3, after_step=lambda step: change(inner, step))
    assert found == [index + 1000 * (index // 6) for index in range(18)]


def test_a_change_that_is_seen_too_late_is_refused():
    dataset = Numbers(600)
    dataset.records = [[index] for index in range(20_000)]
    reading = Reading(lambda: dataset, data__workers=1, hooks=HOOKS)
    with pytest.raises(InputError, match="the loader workers did not see that"):
        reading.values(5, after_step=lambda step: dataset.records[777].append(step))


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: ConcatDataset([inner, Numbers()])])
def test_a_changed_length_is_refused(wrap):
    inner = Numbers()
    with pytest.raises(InputError, match=r"has changed from \d+ to \d+.*data\.sampler"):
        Reading(lambda: wrap(inner)).values(3, after_step=inner.values.append)


@pytest.mark.parametrize("first", [0, 3])
def test_a_sampler_follows_the_length_that_set_epoch_gives(first):
    reading = Reading(Resized, first=first, data__sampler=lambda dataset, epoch, seed: range(len(dataset)))
    assert reading.values(5 - first) == by_plain_loop(*resized(), 30)[6 * first :]


def test_a_run_in_epochs_cannot_follow_a_length():
    with pytest.raises(InputError, match="has changed from 4 to 9"):
        Reading(Resized, train__epochs=3).values(2)


def test_settings_that_answer_for_any_attribute_are_left_alone():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    dataset = Numbers()
    dataset.settings = Settings(size=3)
    assert len(Reading(lambda: dataset, data__workers=1, hooks=HOOKS).values(2)) == 12


class Noisy(Numbers):
    def __init__(self, draw):
        super().__init__()
        self.transforms = [draw]

    def __getitem__(self, index):
        return {"noise": float(self.transforms[0]())}


class MakesItsGeneratorLate(Numbers):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(0)
        return {"noise": self.generator.random()}


class SeedsEachEpoch(MakesItsGeneratorLate):
    def set_epoch(self, epoch):
        self.generator = random.Random(epoch)


def from_torch(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda: torch.rand((), generator=generator, dtype=torch.float64)


NOISY = {
    "numpy": lambda seed=0: Noisy(np.random.default_rng(seed).normal),
    "older numpy": lambda seed=0: Noisy(np.random.RandomState(seed).rand),
    "python": lambda seed=0: Subset(Noisy(random.Random(seed).random), range(8)),
    "torch": lambda seed=0: Noisy(from_torch(seed)),
    "module's": lambda: Noisy(lambda: MODULES_GENERATOR.normal()),
    "each epoch": SeedsEachEpoch,
}


@pytest.mark.parametrize("kind", NOISY)
def test_an_own_generator_gives_each_sample_its_own_draws_on_any_split(kind):
    reading = Reading(NOISY[kind])
    alone = reading.values(4, "noise")
    assert len(set(alone)) == 24
    assert "generator of its own" in reading.sources[0].notes()[0]
    assert Reading(NOISY[kind], 2, first=1, data__workers=1).values(3, "noise") == alone[6:]


def test_a_generator_that_is_made_late_and_the_users_own_seed_count_too():
    assert len(set(Reading(MakesItsGeneratorLate, 3).values(4, "noise"))) == 24
    first, second = (Reading(lambda seed=seed: NOISY["numpy"](seed)).values(1, "noise") for seed in (0, 1))
    assert set(first).isdisjoint(second)


def sliding_rows():
    class Rows(Sliding):
        def __getitem__(self, index):
            return row(super().__getitem__(index)["index"])

    return Subset(Rows(), range(8))


def test_set_epoch_through_the_command(project):
    stream = dict(type=f"{__name__}:sliding_rows")
    project.configure({"model": own("Noting"), "data.train": stream, "data.shuffle": False, "data.workers": 1})
    project.train("--steps", 2, "--nproc", 2)
    found = steps_of(taken(project.folder))
    project.train("--resume")
    assert np.ravel(found + steps_of(taken(project.folder))).tolist() == by_plain_loop(*bare(), 24)
