"""What an output folder replaces, removes and refuses."""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest

from zerotrain.errors import InputError
from zerotrain.outputs import Inputs, OutputFolder, Purpose, file_name, named_paths, replacing


@pytest.fixture(autouse=True, params=["attributes", "none"])
def file_system(request, tmp_path, monkeypatch):
    def unsupported(*_arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if request.param == "none":
        monkeypatch.setattr(os, "setxattr", unsupported)
        monkeypatch.setattr(os, "getxattr", unsupported)
    monkeypatch.chdir(tmp_path)


def put(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def held(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != ".zerotrain")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def output(folder="out", origin="val", kind="results", inputs=(), overwrite=False):
    return OutputFolder(Path(folder), Purpose.of(kind, origin), Inputs(inputs), overwrite, "Choose another")


def write(files, *arguments, known=True, **settings):
    place = output(*arguments, **settings)
    place.check(files if known else None)
    with place.written() as staged:
        put({staged / name: text for name, text in files.items()})


@pytest.mark.parametrize("known", [True, False])
def test_a_repeat_replaces_its_own_files_and_leaves_no_stale_one(known):
    write({"a.txt": "1", "08/b.txt": "1"}, known=known)
    write({"a.png": "1"}, kind="pictures", known=known)
    write({"c.txt": "1"}, "out/within", known=known)
    write({"a.txt": "2"}, known=known)
    assert held("out") == {"a.txt": "2", "a.png": "1", "within/c.txt": "1"}
    assert not Path("out/08").exists()


def test_what_the_user_has_changed_or_copied_is_the_users():
    write({"a.txt": "1", "b.txt": "1"})
    shutil.copytree("out", "out/kept")
    put({"out/a.txt": "2", "out/b.txt": "2"})
    with pytest.raises(InputError, match=r"a\.txt has been changed since zerotrain wrote it.*--overwrite"):
        write({"a.txt": "3"})
    write({"a.txt": "3"}, overwrite=True)
    assert held("out") == {"a.txt": "3", "b.txt": "2", "kept/a.txt": "1", "kept/b.txt": "1"}


def test_results_of_other_inputs_are_neither_replaced_nor_removed():
    write({"a.txt": "val"})
    write({"b.txt": "test"}, origin="test")
    with pytest.raises(InputError, match="for other inputs"):
        write({"a.txt": "test"}, origin="test")
    assert held("out") == {"a.txt": "val", "b.txt": "test"}


def test_only_unknown_names_hold_other_files_against_a_folder():
    put({"out/notes.md": "mine", "out/.gitkeep": ""})
    with pytest.raises(InputError, match=r"notes\.md .* not known before the work"):
        output().check(None)
    with pytest.raises(InputError, match=r"notes\.md"):
        output().check(["*.md"])
    output().check(["*.txt", "a.md"])
    write({"a.txt": "1"}, known=False, overwrite=True)
    assert held("out") == {"notes.md": "mine", ".gitkeep": "", "a.txt": "1"}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("folder", ["data/labels", "store", "linked", "soft", "hard", "data/points/../labels"])
def test_an_input_is_never_a_target(folder, known):
    put({"store/a.txt": "truth", "data/points/a.bin": ""})
    Path("data/labels").symlink_to("../store")
    Path("linked").symlink_to("data/labels")
    Path("soft").mkdir()
    Path("soft/a.txt").symlink_to("../store/a.txt")
    Path("hard").mkdir()
    Path("hard/a.txt").hardlink_to("store/a.txt")
    with pytest.raises(InputError, match="among this command's inputs"):
        output(folder, inputs=["data"], overwrite=True).check(["a.txt"] if known else None)


@pytest.mark.parametrize("root", ["data", "."])
def test_a_new_folder_under_a_data_root_can_be_written_again(root):
    put({"data/labels/a.txt": "truth"})
    for text in "12":
        write({"a.txt": text}, "data/found", inputs=[root], known=False)
    assert held("data") == {"labels/a.txt": "truth", "found/a.txt": "2"}


def test_runs_and_checkpoints_are_never_a_target():
    put(dict.fromkeys(["run/run.json", "run/config.json", "run/metrics.jsonl"], "run"))
    put(dict.fromkeys(["own/manifest.json", "own/weights-00000.safetensors"], "saved"))
    Path("linked").symlink_to("run")
    for folder, name in [("run", "config.json"), ("linked", "model.safetensors"), ("own", "new.txt")]:
        with pytest.raises(InputError, match="belongs to the"):
            write({name: "1"}, folder, overwrite=True)
    write({"table.json": "1"}, "run", known=False)
    assert held("run")["table.json"] == "1"


def test_a_link_is_replaced_and_not_written_through():
    put({"mine.txt": "mine", "out/b.txt.partial": "mine"})
    Path("out/a.txt").symlink_to("../mine.txt")
    Path("out/b.txt").hardlink_to("mine.txt")
    write({"a.txt": "1", "b.txt": "1"}, overwrite=True)
    with replacing(Path("out/b.txt")) as partial:
        partial.write_text("2")
    assert held(".") == {"mine.txt": "mine", "out/a.txt": "1", "out/b.txt": "2", "out/b.txt.partial": "mine"}


def test_a_file_that_turns_up_during_the_work_stays_and_so_does_the_work():
    place = output()
    with pytest.raises(InputError, match="the new files are in"), place.written() as staged:
        put({staged / "a.txt": "new", staged / "b.txt": "new", "out/b.txt": "mine"})
    assert held(staged) == {"a.txt": "new", "b.txt": "new"}
    assert Path("out/b.txt").read_text() == "mine" and not Path("out/a.txt").exists()


def test_a_failure_changes_nothing():
    write({"a.txt": "1"})
    for folder in ("out", "new/folder"):
        with pytest.raises(ZeroDivisionError), output(folder).written() as staged:
            put({staged / "a.txt": "2"})
            raise ZeroDivisionError
    assert held(".") == {"out/a.txt": "1"} and not Path("new").exists()


def test_two_samples_never_share_a_name():
    with pytest.raises(InputError, match=r"a\.bin and a\.pcd would both be written to out/a\.txt"):
        output().check([("a.txt", Path("a.bin")), ("a.txt", Path("a.pcd"))])
    place = output()
    with place.written() as staged, place.staging.watched():
        for text in "12":
            put({staged / "a.txt": text, staged / "note.txt": "same"})
        put({staged / "sum.txt": "1"})
        put({staged / "sum.txt": (staged / "sum.txt").read_text() + "2"})
        with pytest.raises(InputError, match="leads out of its folder"):
            (staged / "../../../a.txt").write_text("3")
    assert held("out") == {"a~1.txt": "1", "a.txt": "2", "note.txt": "same", "sum.txt": "12"}


def test_distinct_samples_get_distinct_names_within_the_folder():
    rng = random.Random(0)
    pieces = ["a", "A", "/", "\\", "..", ".", "_", " ", "\0", "\n", "é", "字" * 50, "x" * 250]
    samples = {"".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(400)}
    write({file_name(sample, ".txt"): ascii(sample) for sample in samples})
    assert sorted(path.read_text() for path in Path("out").glob("[!.]*")) == sorted(map(ascii, samples))
    assert file_name("000001 (2).v1", ".txt") == "000001 (2).v1.txt"


def test_paths_are_found_in_settings_and_in_objects():
    class Scans:
        def __init__(self):
            self.files = [Path("scans/a.bin")]
            self.itself = self

    put({"scans/a.bin": "", "val/a.txt": "", "shards/0.tfrecord": ""})
    settings = dict(split="val", separator="/", parts=[dict(root="shards/*.tfrecord")], text="x" * 5000, absent="no")
    assert set(map(str, named_paths(settings, Scans()))) == {"scans/a.bin", "shards/0.tfrecord"}
