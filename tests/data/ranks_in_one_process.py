"""Reads a run's steps as its ranks would, without a model."""

import contextlib
import itertools

from tests.project import BASE
from zerotrain.checkpoint.hook_state import join_tensors, split_tensors
from zerotrain.config.read.resolving import check_config, override
from zerotrain.data.streaming.source import StreamSource, begin_step_in_one_process
from zerotrain.training.job.building import open_source
from zerotrain.utils import departures


class Reading:
    """`make` builds each rank's data set. `state` is that of an earlier reading, which ended after step `first`."""

    def __init__(self, make, ranks=1, first=0, state=None, **changes):
        keys = {key.replace("__", "."): value for key, value in changes.items()}
        config = check_config(override(BASE, keys))
        departures.accept(config.train.accept)
        self.size = config.data.batch_size
        self.position = first * self.size
        self.sources = [open_source(config, make(), ranks, rank) for rank in range(ranks)]
        self.epochs = []
        for source in self.sources if state else ():
            source.restore(state)

    def steps(self, count, field="index", after_step=lambda step: None):
        """Each step's values of `field`, in the order of the ranks."""
        found = []
        with contextlib.ExitStack() as cleanup:
            readers = [cleanup.enter_context(source.batches(self.position, count)) for source in self.sources]
            for step in zip(*readers, strict=True):
                begin_step_in_one_process(self.sources, self.position)
                self.epochs.append(self.sources[0].epoch_at(self.position))
                found.append([value for part in itertools.chain(*step) for value in part.batch[field].tolist()])
                self.position += self.size
                after_step(self.position // self.size)
        return found

    def values(self, count, field="index", after_step=lambda step: None):
        return list(itertools.chain(*self.steps(count, field, after_step)))

    def state(self):
        """As a checkpoint would give it back."""
        first = self.sources[0]
        assert isinstance(first, StreamSource)
        places = {}
        for source in self.sources:
            places |= source._places_at[self.position].places
        first._places_at[self.position].places.update(places)
        tensors = {}
        return join_tensors(split_tensors(first.state(self.position), tensors, "stream"), tensors)
