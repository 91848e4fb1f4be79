"""Every dtype that safetensors has, and every kind of value in a hook's state."""

import json
import random
import re
import shutil
import warnings
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file, save_file

from tests.project import one_message
from tests.toy import Net
from zerotrain.checkpoint.hook_state import join_tensors, split_tensors
from zerotrain.checkpoint.snapshot import WEIGHT
from zerotrain.checkpoint.sources import FileSource
from zerotrain.checkpoint.tensor_file import Pending, check_storable, write_tensors
from zerotrain.errors import InputError

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


def library_has(dtype):
    try:
        safetensors.TensorSpec(dtype=str(dtype).removeprefix("torch."), shape=[0], data_ptr=0, data_len=0)
    except safetensors.SafetensorError:
        return False
    return True


STORABLE = list(filter(library_has, DTYPES))


def table(dtype, seed=0):
    """3 x 5 values of random bits, so that two ranks get unequal shares."""
    generator = torch.Generator().manual_seed(seed)
    # Below 124 no byte makes a half-precision NaN, whose bits would not survive the export's widening.
    limit = {torch.bool: 2, torch.float16: 124, torch.bfloat16: 124}.get(dtype, 256)
    return torch.randint(limit, (3, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)


def facts(value):
    """All that there is to know about a value, in a form that == compares exactly."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.reshape(-1).view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [facts(pair) for pair in value.items()]
    return type(value), list(map(facts, value)) if isinstance(value, list | tuple) else repr(value)


def through_a_file(state, path):
    tensors = {}
    text = json.dumps(split_tensors(state, tensors, "hooks"))
    write_tensors(path, {key: Pending.of(tensor) for key, tensor in tensors.items()})
    return join_tensors(json.loads(text), load_file(path))


@pytest.mark.parametrize("dtype", STORABLE, ids=str)
def test_we_and_the_library_read_each_other(tmp_path, dtype):
    check_storable("table", dtype)
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    write_tensors(ours, {"table": Pending.of(table(dtype))})
    save_file({"table": table(dtype)}, theirs)
    assert safetensors.deserialize(ours.read_bytes()) == safetensors.deserialize(theirs.read_bytes())
    source = FileSource(theirs)
    assert source.shapes == {"table": (3, 5)}
    assert facts(source.read("table", WEIGHT, 3, 10)) == facts(table(dtype).view(-1)[3:10])
    assert facts(through_a_file([table(dtype).T], ours)) == facts([table(dtype).T.contiguous()])


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in STORABLE], ids=str)
def test_a_dtype_that_the_library_lacks_is_refused(dtype):
    with pytest.raises(InputError, match=rf"head\.table cannot be saved.* no {dtype}\. Keep it as"):
        check_storable("head.table", dtype)


def test_views_are_written_by_their_values(tmp_path):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    views = {"conjugate": numbers.conj(), "negative": numbers[:1].conj().imag, "one": numbers.real[1:]}
    write_tensors(tmp_path / "file", {key: Pending.of(view) for key, view in views.items()})
    found = {key: tensor.tolist() for key, tensor in load_file(tmp_path / "file").items()}
    assert found == {"conjugate": [1 - 2j, 3 + 4j], "negative": [-2], "one": [3]}


def odd_state():
    return {
        "numbers": [np.float32(0.1), np.float64(0.1), np.bool_(True), np.uint64(2**64 - 1), np.complex128(1j), 2**100],
        "not finite": [np.float32("nan"), np.float16("inf"), float("nan"), -float("inf"), -0.0],
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.array(7, ">i2"), np.empty((0, 3)), np.array(["car", "é"])],
        "records": np.array([(1, 0.5)], dtype=[("step", "i4"), ("loss", "f2")]),
        "keys": {1: torch.ones(1), "1": torch.zeros(1), (2, "a"): None, np.int8(3): True, None: np.str_("")},
        "a/b": torch.tensor(1),
        "a": {"b": torch.tensor(2)},
        "caf\udce9.jpg": torch.tensor(3),
        "reserved": [{"__tensor__": "hooks/a/b"}, {"__tensor__": None}, {"__tensor__": ["tuple", []]}],
        "containers": [Counter(car=2), OrderedDict(b=1, a=2), (), {}],
        "generators": [random.Random(1).getstate(), np.random.RandomState(1).get_state()],
    }


def test_odd_state_comes_back_as_it_was(tmp_path):
    assert facts(through_a_file(odd_state(), tmp_path / "file")) == facts(odd_state())


KEYS = st.sampled_from(["a", "a/a", "a'", "0", 0, "__tensor__"])
ARRAYS = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
LEAVES = st.floats() | st.text() | st.integers(0, 99).map(torch.tensor) | ARRAYS | ARRAYS.map(lambda array: array[()])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)))
def test_any_state_comes_back_as_it_was(tmp_path_factory, state):
    assert facts(through_a_file(state, tmp_path_factory.mktemp("state") / "file")) == facts(state)


def test_a_hook_may_write_into_the_state_that_it_loaded():
    tensors = {}
    values = split_tensors([torch.ones(2), np.ones(2)], tensors, "hooks")
    for value in join_tensors(values, tensors):
        value += 1
    assert [value.tolist() for value in join_tensors(values, tensors)] == [[1, 1], [1, 1]]


def unstorable():
    loop = []
    loop.append(loop)
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
        masked = torch.masked.masked_tensor(torch.ones(1), torch.tensor([True]))
    return [
        ({1, 2}, "not this set"),
        (np.array([None]), "ndarray of dtype object"),
        (np.ma.masked_array([1], mask=[True]), "MaskedArray"),
        ({object(): 1}, "(a key)"),
        (loop, "cannot contain itself"),
        (torch.ones(1, dtype=torch.complex128), "view_as_real"),
        *((tensor, "to_dense") for tensor in (torch.eye(2).to_sparse(), torch.ones(1, device="meta"), nested, masked)),
    ]


def test_what_cannot_be_stored_is_named_by_its_place():
    for value, words in unstorable():
        with pytest.raises(InputError, match=rf"^hooks/Mine\.0/best/1.*{re.escape(words)}"):
            split_tensors({"Mine.0": {"best": [0, value]}}, {}, "hooks")


def tabled_net(seed):
    model = Net()
    for number, dtype in enumerate(STORABLE):
        model.register_buffer(f"table{number}", table(dtype, seed))
    return model


class Keeper:
    def state_dict(self):
        return odd_state()

    def load_state_dict(self, state):
        Path("loaded.txt").write_text(ascii(facts(state)))


def assert_has_the_tables(weights, seed):
    for number, dtype in enumerate(STORABLE):
        expected = table(dtype, seed).float() if dtype in (torch.float16, torch.bfloat16) else table(dtype, seed)
        assert facts(weights[f"table{number}"]) == facts(expected), dtype


def test_a_run_saves_resumes_exports_and_finetunes_every_kind(project):
    def configure(seed, steps):
        model, hook = dict(type=f"{__name__}:tabled_net", seed=seed), dict(type=f"{__name__}:Keeper")
        project.configure({"model": model, "hooks": [hook], "train.steps": steps, "checkpoint.background": True})

    configure(seed=1, steps=2)
    project.train("--nproc", 2, "--cfg-options", "checkpoint.every_steps=1")
    assert_has_the_tables(project.weights(), seed=1)
    # The resume then takes the checkpoint that was written in the background.
    shutil.rmtree(project.checkpoint(2))
    # From here on the model is built with other tables, so the right ones can come only from the files.
    configure(seed=2, steps=2)
    project.train("--resume")
    assert project.saved()[-1] == 2
    assert_has_the_tables(project.weights(), seed=1)
    assert (project.folder / "loaded.txt").read_text() == ascii(facts(odd_state()))
    project.train("--finetune", "run/model.safetensors", into="tuned")
    assert_has_the_tables(project.weights("tuned"), seed=1)
    if torch.__version__ < "2.6":
        one_message(project.zerotrain("export", "run", "out.pth", ok=False), "uint16", "Export as .safetensors")
    else:
        project.zerotrain("export", "run", "out.pth")
        assert_has_the_tables(torch.load(project.folder / "out.pth", weights_only=True), seed=1)
        project.train("--finetune", "out.pth", into="from_pth")
        assert_has_the_tables(project.weights("from_pth"), seed=1)
