"""Other people's weights stay in their folder and cost no more than their size, and honest ones still load."""

import codecs
import collections
import functools
import http.server
import io
import json
import pickle
import shutil
import threading
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed import checkpoint as dcp

from tests.capped import capped
from tests.project import assert_same_weights
from tests.weights import fuzzing
from tests.weights.kinds import BESIDE
from tests.weights.saving import net
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.weights import _read_download
from zerotrain.weights.files import open_tensors, read_state_dict

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ONE = torch.ones(1)
HUGE = ONE.expand(10**6, 10**6)
EXPANDS = "expands from"
NOT_HELD = "on values that it does not hold"


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def saved(content, **settings):
    torch.save(content, file := io.BytesIO(), **settings)
    return file.getvalue()


def written(opcodes, compression=zipfile.ZIP_STORED):
    return fuzzing.with_pickle(saved(ONE), lambda _: b"\x80\x02" + opcodes + b".", compression)


def grown(value, step, times):
    return functools.reduce(lambda inner, _: step(inner), range(times), value)


def repeated(function, *arguments):
    return saved([Call(function, arguments) for _ in range(3000)])


def many_names(state):
    return saved({f"{i}._extra_state": state for i in range(9999)})


def converted(tensor):
    return saved(Call(torch._utils._rebuild_device_tensor_from_cpu_tensor, (tensor, torch.double, "cpu", False)))


def quantised(scheme):
    return saved(Call(torch._utils._rebuild_qtensor, (ONE.storage(), 0, (1,), (1,), scheme, False, {})))


def laid_out_anew():
    return Call(*ONE.__reduce_ex__(2), (ONE.storage(), 0, HUGE.shape, (0, 0)))


COSTLY = {
    "deep dicts": (lambda: saved(grown(ONE, lambda inner: {"a": inner}, 99)), "nested more than 64"),
    "deep key": (lambda: written(b"})" + b"\x85" * 10**6 + b"Ns"), "nested more than 64"),
    "doubled key": (lambda: written(b"})" + b"q\0h\0\x86" * 60 + b"Ns"), EXPANDS),
    "doubled dicts": (lambda: saved(grown({}, lambda inner: {"a": inner, "b": inner}, 60)), "repeats more than"),
    "high number": (lambda: written(b"\x8fr\xff\xff\xff\x7f"), "out of order"),
    "long bytearray": (lambda: written(b"\x96" + (2**33).to_bytes(8, "little")), "not a whole torch file"),
    "classes": (lambda: written(b"ca\nb\n" * 10**5), EXPANDS),
    "packed pickle": (lambda: written(b"\x8f" * 10**7, zipfile.ZIP_DEFLATED), EXPANDS),
    "packed tensor": (lambda: fuzzing.with_pickle(saved(torch.zeros(2**24)), bytes, zipfile.ZIP_DEFLATED), EXPANDS),
    "blank bytes": (lambda: saved(Call(bytearray, (2**33,))), NOT_HELD),
    "blank tensor": (lambda: saved(Call(torch.Tensor, (2**33,))), NOT_HELD),
    "set of a tensor": (lambda: saved(Call(set, (HUGE,))), NOT_HELD),
    "codec": (lambda: saved(grown(b"a", lambda inner: Call(codecs.encode, (inner, "hex")), 40)), "unusual codec"),
    "copied bytes": (lambda: repeated(bytearray, bytes(10**6)), EXPANDS),
    "copied dict": (lambda: repeated(collections.OrderedDict, dict.fromkeys(range(10**4))), EXPANDS),
    "converted": (lambda: converted(HUGE), EXPANDS),
    "nested": (lambda: saved(Call(torch._utils._rebuild_nested_tensor, (ONE, HUGE, HUGE, HUGE))), EXPANDS),
    "scales": (lambda: quantised((torch.per_channel_affine, HUGE, HUGE, 0)), EXPANDS),
    "laid out anew": (lambda: converted(laid_out_anew()), "anew"),
    "expanded": (lambda: saved({"weight": HUGE}), EXPANDS),
    "extra state": (lambda: many_names([torch.ones(2**16)]), EXPANDS),
    "long name": (lambda: saved({"a." * 10**5: ONE}), "the name of a tensor is 1 KiB"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_small_torch_file_that_asks_for_much_is_refused(tmp_path, case):
    make, words = COSTLY[case]
    (tmp_path / "a.pt").write_bytes(make())
    with pytest.raises(InputError, match=rf"a\.pt.*{words}"):
        capped(read_state_dict, tmp_path / "a.pt")


@pytest.mark.parametrize("kind", BESIDE)
def test_what_honest_files_hold_beside_their_weights_does_not_stop_them(tmp_path, kind):
    weights = net().state_dict()
    for protocol, is_zip in [(2, True), (2, False), (5, True)]:
        content = {"state_dict": weights, "beside": BESIDE[kind]()}
        torch.save(content, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        assert_same_weights(dict(read_state_dict(tmp_path / "a.pt")), weights)


def test_expanded_and_compressed_tensors_are_read(tmp_path):
    weights = {"ids": torch.arange(512).expand(64, -1)}
    content = saved(weights | {"unwanted": HUGE})
    (tmp_path / "a.pt").write_bytes(fuzzing.with_pickle(content, bytes, zipfile.ZIP_DEFLATED))
    assert torch.equal(open_tensors(tmp_path / "a.pt")["ids"], weights["ids"])


@pytest.mark.parametrize("weight", [torch.ones(1, 7).to_sparse(), torch.empty(1, 7, device="meta")])
def test_a_wanted_tensor_without_plain_values_is_refused(tmp_path, weight):
    torch.save({"head.weight": weight}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt holds head\.weight as a sparse or meta tensor"):
        fuzzing.read_weights(tmp_path / "a.pt")


def index_of(name):
    return json.dumps({"weight_map": {"a": name}})


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("model.safetensors.index.json", lambda outside: index_of("../a.safetensors"), "lies outside"),
        ("pytorch_model.bin.index.json", lambda outside: index_of(str(outside)), "lies outside"),
        ("model.safetensors.index.json", lambda outside: index_of("a" * 300), "no file can be called"),
        ("model.safetensors.index.json", lambda outside: "[" * 10**6, "nested more than 64"),
        ("latest", lambda outside: "..", "lies outside"),
        ("latest", lambda outside: "a" * 2000, "1 KiB"),
    ],
)
def test_a_folders_files_name_nothing_outside_it(tmp_path, name, text, words):
    save_file({"a": ONE}, tmp_path / "a.safetensors")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_text(text(tmp_path / "a.safetensors"))
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        capped(read_state_dict, tmp_path / "model")


def test_the_links_of_a_hub_cache_are_followed(tmp_path):
    snapshot = tmp_path / "snapshots" / "0"
    snapshot.mkdir(parents=True)
    save_file({"a": ONE}, tmp_path / "blob1")
    (tmp_path / "blob2").write_text(index_of("model-00001-of-00002.safetensors"))
    (snapshot / "model-00001-of-00002.safetensors").symlink_to("../../blob1")
    (snapshot / "model.safetensors.index.json").symlink_to("../../blob2")
    assert read_state_dict(snapshot) == {"a": ONE}


@pytest.mark.parametrize(("size", "path", "words"), [(1, "../a", "lies outside"), (10**12, "__0_0.distcp", EXPANDS)])
def test_a_distributed_checkpoint_stays_in_its_folder_and_its_size(tmp_path, size, path, words):
    dcp.save({"a": ONE}, checkpoint_id=tmp_path, no_dist=True)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    entry = metadata.state_dict_metadata["a"]
    entry.size = entry.chunks[0].sizes = torch.Size([size])
    next(iter(metadata.storage_data.values())).relative_path = path
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=rf"\.metadata.*{words}"):
        capped(read_state_dict, tmp_path)


def test_a_download_for_mmengine_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    torch.save({"a": ONE, "trap": Call(shutil.copy, (__file__, str(tmp_path / "ran")))}, tmp_path / "a.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        # The second time it comes from torch's cache.
        for _ in range(2):
            assert _read_download(f"http://127.0.0.1:{server.server_port}/a.pth")["a"] == ONE
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", fuzzing.READERS)
def test_a_damaged_file_is_read_or_refused(tmp_path, name):
    def run():
        case = fuzzing.READERS[name](tmp_path)
        return {fuzzing.outcome(name, case, seed, tmp_path) for seed in range(100)}

    assert capped(run) == {"read", "refused"}
