"""A user's streams and samplers, and a model that notes which samples it was given."""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import torch

from tests.toy import Net


def own(name, **arguments):
    return dict(type=f"{__name__}:{name}", **arguments)


def row(index):
    x = torch.randn(5, generator=torch.Generator().manual_seed(index))
    return {"x": x, "y": x.sum().sin(), "index": index}


class Noting(Net):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def forward(self, batch):
        if self.training:
            with Path(f"taken-{os.environ['RANK']}.jsonl").open("a") as file:
                print(json.dumps(batch["index"].tolist()), file=file)
        return super().forward(batch)


def taken(folder):
    """Each rank's micro-batches since the last call."""
    files = sorted(folder.glob("taken-*.jsonl"))
    found = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
    for file in files:
        file.unlink()
    return found


def steps_of(by_rank):
    return [list(itertools.chain(*parts)) for parts in zip(*by_rank, strict=True)]


def read_so_far(folder):
    return [int(word) for word in (folder / "read.txt").read_text().split()]


class Rows(torch.utils.data.IterableDataset):
    """It splits itself among a loader's workers, as torch's manual advises."""

    def __init__(self, count=20, broken=None):
        self.count, self.broken = count, broken

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for index in range(worker.id if worker else 0, self.count, worker.num_workers if worker else 1):
            yield self._read(index)

    def _read(self, index):
        if index == self.broken:
            raise ValueError("a torn record")
        with Path("read.txt").open("a") as file:
            print(index, file=file)
        return row(index)


class Jittered(Rows):
    def __iter__(self):
        for sample in super().__iter__():
            yield sample | {"x": sample["x"] + 0.1 * (torch.rand(5) + random.random() + np.random.rand())}


class Files(Rows):
    """File f holds the samples 100 f, 100 f + 1 and so on."""

    def __init__(self, sizes, broken=None):
        super().__init__(broken=broken)
        self.files = [range(100 * file, 100 * file + size) for file, size in enumerate(sizes)]

    def shard(self, index, count):
        self.files = self.files[index::count]

    def __iter__(self):
        return map(self._read, itertools.chain(*self.files))


class Bookmarked(Files):
    """It stays at its end once it has reached that."""

    done = 0

    def __iter__(self):
        for index in list(itertools.chain(*self.files))[self.done :]:
            self.done += 1
            yield self._read(index)

    def state_dict(self):
        return {"done": np.int64(self.done)}

    def load_state_dict(self, state):
        self.done = int(state["done"])


class Late(Bookmarked):
    """It counts a sample only when the next is asked for, and only every `stride` samples."""

    def __init__(self, sizes, stride):
        super().__init__(sizes)
        self.stride = stride

    def __iter__(self):
        for number, index in list(enumerate(itertools.chain(*self.files), start=1))[self.done :]:
            sample = self._read(index)
            yield sample | {"x": sample["x"] + 0.1 * torch.rand(5)}
            self.done = number - number % self.stride
        self.done = 0


class WholeBookmarked(Bookmarked):
    shard = None


class ByRank(Rows):
    def __iter__(self):
        return map(row, range(torch.distributed.get_rank(), self.count, torch.distributed.get_world_size()))


class Unseeded(Rows):
    def __iter__(self):
        return map(row, np.random.default_rng().permutation(10**4).tolist())


def generated(count):
    for index in range(count):
        yield row(index)


def hugging_face(pattern, shuffled=False):
    import datasets

    found = datasets.load_dataset("json", data_files=pattern, split="train", streaming=True, cache_dir="cache")
    return (found.shuffle(seed=3, buffer_size=4) if shuffled else found).with_format("torch")


def web(pattern, by_node=True):
    import webdataset

    splitter = {"nodesplitter": webdataset.split_by_node} if by_node else {}
    return webdataset.WebDataset(pattern, shardshuffle=2, detshuffle=True, seed=1, **splitter).decode().map(_of_json)


def _of_json(sample):
    return {key: torch.tensor(value) for key, value in sample["json"].items()}


def growing(dataset, epoch, seed, first=5):
    return np.random.default_rng([seed, epoch]).choice(len(dataset), first + 2 * epoch)


class Ahead:
    """Its state is that of the records that it has read, of which five wait in a buffer."""

    def __init__(self, shuffles=False, count=60):
        self.shuffles = shuffles
        self.count = count
        self.read = 0
        self.buffer = []

    def __iter__(self):
        draw = random.Random(0)
        while self.read < self.count or self.buffer:
            while self.read < self.count and len(self.buffer) < 6:
                self.buffer.append(self.read)
                self.read += 1
            yield row(self.buffer.pop(draw.randrange(len(self.buffer)) if self.shuffles else 0))
        self.read = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]
