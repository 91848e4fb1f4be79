"""A pass over a stream has each of its samples once, on any split and across any resume."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.mine import Ahead, Bookmarked, Files, Unseeded, row
from tests.data.ranks_in_one_process import Reading
from tests.data.test_streams import web
from tests.project import toy
from zerotrain.config.build import build
from zerotrain.data.streaming.cursor import fingerprint
from zerotrain.data.streaming.source import StreamSource
from zerotrain.errors import InputError

pytestmark = pytest.mark.usefixtures("in_own_folder")


@pytest.fixture(scope="module")
def in_own_folder(tmp_path_factory):
    """The streams note what they read in a file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("streams"))
        yield


def assert_in_passes(steps, everything):
    """After each step, no sample has come twice more often than another."""
    counts = Counter(dict.fromkeys(everything, 0))
    for step in steps:
        counts.update(step)
        assert counts.keys() == set(everything) and max(counts.values()) - min(counts.values()) <= 1


def resumed(make, stop, end, before=1, after=1, **changes):
    first = Reading(make, before, **changes)
    steps = first.steps(stop)
    return steps + Reading(make, after, stop, first.state(), **changes).steps(end - stop)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 14), min_size=1, max_size=4).filter(any), st.sampled_from([2, 3]), st.data())
def test_unequal_parts_give_each_sample_once_a_pass_and_resume_exactly(sizes, ranks, data):
    kind = data.draw(st.sampled_from([Files, Bookmarked]))
    accumulate = data.draw(st.integers(1, 2))
    with pytest.MonkeyPatch.context() as patch:
        # It forks, and these streams have no generator.
        patch.setattr(StreamSource, "_parts_would_draw_alike", lambda *_: False)
        reading = Reading(lambda: kind(sizes), ranks, engine__accumulate=accumulate)
        whole = reading.steps(9)
        stop = data.draw(st.integers(1, 8))
        assert resumed(lambda: kind(sizes), stop, 9, ranks, ranks, engine__accumulate=accumulate) == whole
    assert_in_passes(whole, list(itertools.chain(*Files(sizes).files)))
    assert reading.epochs == [6 * step // sum(sizes) for step in range(9)]


@pytest.mark.parametrize(("before", "after", "workers"), [(2, 1, 0), (1, 2, 0), (2, 3, 0), (1, 3, 2)])
def test_a_resume_on_other_ranks_loses_and_repeats_nothing(before, after, workers):
    steps = resumed(lambda: Bookmarked([4, 19, 8]), 3, 12, before, after, data__workers=workers)
    assert_in_passes(steps, list(itertools.chain(*Files([4, 19, 8]).files)))


class WholeFiles:
    """Its state counts whole files, and every fourth sample is the same."""

    def __init__(self):
        self.file = 0
        self.read = 0

    def __iter__(self):
        while self.file < 9:
            for i in range(20):
                self.read += 1
                yield row(999 if i % 4 == 3 else 100 * self.file + i)
            self.file += 1

    def state_dict(self):
        return {"file": self.file}

    def load_state_dict(self, state):
        self.file = state["file"]


class ShuffledButCounted(Bookmarked):
    shard = None

    def __iter__(self):
        for index in random.sample(range(25), 25)[self.done :]:
            self.done += 1
            yield row(index)
        self.done = 0


class ShuffledAnewByItsGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return map(row, self.generator.permutation(25).tolist())


STREAMS = {
    "prefetching": Ahead,
    "shuffle buffer": lambda: Ahead(shuffles=True),
    "whole files": WholeFiles,
    "global shuffle": lambda: ShuffledButCounted([25]),
    "own shuffle": ShuffledAnewByItsGenerator,
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("stop", [1, 2, 7, 10, 17])
def test_a_state_that_is_out_of_step_with_the_samples_still_resumes_exactly(kind, stop):
    assert resumed(STREAMS[kind], stop, 20) == Reading(STREAMS[kind]).steps(20)


def test_a_sound_state_saves_reading_the_pass_again():
    first = Reading(WholeFiles)
    first.steps(27)
    stream = WholeFiles()
    assert Reading(lambda: stream, 1, 27, first.state()).steps(1) == [[802, 999, 804, 805, 806, 999]]
    assert stream.read == 22 + 6


def test_an_order_that_cannot_be_found_again_needs_to_be_accepted(caplog):
    with pytest.raises(InputError, match=r'other samples than before the resume.*add "stream_order"'):
        resumed(Unseeded, 2, 3)
    assert len(resumed(Unseeded, 2, 3, train__accept=["stream_order"])) == 3
    assert "other samples than before the resume" in caplog.text


def test_the_places_that_earlier_versions_stored_still_resume():
    counted = dict(epoch=0, offset=3, steps=1, mark=fingerprint(row(2)), state={"done": 3}, lags=False)
    replayed = counted | dict(mark=fingerprint(row(102)), state=None)
    state = dict(epoch=0, readers=2, parts=[counted, replayed])
    assert Reading(lambda: Bookmarked([9, 9]), 2, 1, state).steps(1) == [[3, 4, 5, 103, 104, 105]]


class Jittered(Files):
    def __init__(self, by_index):
        super().__init__([12, 12])
        self.by_index = by_index
        self.generator = np.random.default_rng(0)

    def shard(self, index, count):
        super().shard(index, count)
        if self.by_index:
            self.generator = np.random.default_rng(index)

    def __iter__(self):
        return (sample | {"noise": self.generator.normal()} for sample in super().__iter__())


class MakesItsGenerator(Files):
    def __init__(self, for_each_sample):
        super().__init__([12, 12])
        self.for_each_sample = for_each_sample

    def __iter__(self):
        generator = random.Random(0)
        for index in generator.sample(list(itertools.chain(*self.files)), 12 * len(self.files)):
            yield {"noise": generator.random() if self.for_each_sample else index}


@pytest.mark.parametrize(
    ("kind", "argument", "is_cut"),
    [
        (Jittered, False, False),
        (Jittered, True, True),
        (MakesItsGenerator, True, False),
        (MakesItsGenerator, False, True),
    ],
)
def test_a_streams_own_generator_gives_no_two_ranks_the_same_draws(kind, argument, is_cut):
    reading = Reading(lambda: kind(argument), 2)
    assert len(set(reading.values(4, "noise"))) == 24
    assert ("in 2 parts" in reading.sources[0].describe()) == is_cut


class Shifted(Files):
    shift = 0

    def __iter__(self):
        return (sample | {"index": sample["index"] + self.shift} for sample in super().__iter__())


def test_a_hooks_change_reaches_the_parts_or_is_refused():
    stream = Shifted([9, 9])

    def shift(step):
        stream.shift += 1000

    assert Reading(lambda: stream, 2).steps(2, after_step=shift)[1] == [1003, 1004, 1005, 1103, 1104, 1105]
    with pytest.raises(InputError, match="has been changed, and the loader workers read copies"):
        Reading(lambda: stream, data__workers=1, hooks=[toy("Act")]).steps(2, after_step=shift)


SPLITS = {
    "skip": lambda whole: whole.skip(8),
    "take": lambda whole: whole.take(22),
    "shuffled first": lambda whole: whole.shuffle(seed=1, buffer_size=10).skip(8),
    "shuffled last": lambda whole: whole.skip(8).shuffle(seed=1, buffer_size=10),
    "by index": lambda whole: whole.filter(lambda _, index: index % 7 > 0, with_indices=True),
}


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"index": list(range(40))}).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize("kind", SPLITS)
def test_a_stream_that_was_split_by_position_keeps_its_samples_in_every_pass(kind):
    def make():
        return SPLITS[kind](hugging_face()).with_format("torch")

    assert_in_passes(resumed(make, 7, 18, before=2, after=3), [int(sample["index"]) for sample in make()])


def test_a_split_that_is_drawn_anew_each_time_is_refused():
    with pytest.raises(InputError, match="shuffled without a seed before take or skip"):
        Reading(lambda: hugging_face().shuffle().skip(8))


@pytest.mark.parametrize("kind", ["slice", "repeat"])
def test_a_webdataset_that_slices_or_repeats(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    spec = web(tmp_path)

    def make():
        shards = build(spec, "data.train")
        return shards.slice(6, None) if kind == "slice" else shards.repeat()

    everything = {int(sample["index"]) for sample in itertools.islice(make(), 24)}
    assert_in_passes(Reading(make, 3).steps(12), everything)


def test_samples_of_any_class_are_told_apart():
    class Record:
        def __init__(self, value):
            self.value = torch.tensor(value)

    assert fingerprint(Record(1)) == fingerprint(Record(1)) != fingerprint(Record(2))
