"""Iterable data sets, through the real command."""

import itertools
import json

import pytest
import torch
from torch.utils.data import default_collate

from tests.data.mine import own, read_so_far, row, steps_of, taken
from tests.project import assert_same_weights, one_message, toy
from tests.toy import Net

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": "hf"}


def configure(project, stream, **changes):
    keys = {key.replace("__", "."): value for key, value in changes.items()}
    project.configure({"model": own("Noting"), "data.train": stream, **keys})


def plain_loop(samples, steps):
    torch.manual_seed(0)
    model, endless = Net(), itertools.cycle(samples)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(default_collate(list(itertools.islice(endless, 6))))["loss_fit"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("stream", [own("Rows"), own("generated", count=20)], ids=["class", "generator"])
def test_a_stream_gives_the_plain_loops_weights_across_ranks_workers_and_engines(project, stream):
    configure(project, stream, engine__accumulate=2)
    project.train("--steps", 2, "--nproc", 2, "--zero", 3, "--cfg-options", "data.workers=2")
    project.train("--steps", 5, "--resume", "--nproc", 3, "--backend", "deepspeed", "--zero", 2)
    done = project.train("--steps", 8, "--resume")
    assert_same_weights(project.weights(), plain_loop(map(row, range(20)), 8), 1e-5)
    assert [record["epoch"] for record in project.records()] == [0, 0, 0, 0, 1, 1, 1, 2]
    assert "read again up to there: 10 samples" in done.stdout and "not exact" not in done.stdout + done.stderr


def test_augmentations_depend_on_neither_ranks_nor_a_stop(project):
    configure(project, own("Jittered"), train__steps=6)
    project.train(into="whole")
    configure(project, own("Jittered"), train__steps=6, hooks=[toy("Act", at=4, action="SIGTERM")], data__workers=1)
    project.train("--nproc", 2)
    assert project.saved() == [4]
    project.train("--resume")
    assert_same_weights(project.weights(), project.weights("whole"), 1e-5)


def test_with_a_state_nothing_is_read_twice(project):
    configure(project, own("WholeBookmarked", sizes=[20]))
    for steps in (2, 3, 5):
        project.train("--steps", steps, "--resume")
    assert read_so_far(project.folder) == [*range(20), *range(10)]
    project.train("--steps", 7, "--resume", "--nproc", 2)
    assert_same_weights(project.weights(), plain_loop(map(row, range(20)), 7), 1e-5)


@pytest.mark.parametrize("stride", [1, 5])
def test_a_state_that_lags_behind_the_samples_still_resumes_at_the_next(project, stride):
    configure(project, own("Late", sizes=[18], stride=stride), train__steps=7)
    project.train(into="whole")
    whole = taken(project.folder)
    said = [project.train("--steps", steps, "--resume").stderr for steps in (2, 3, 4, 7)]
    assert taken(project.folder) == whole and not any(said)
    assert_same_weights(project.weights(), project.weights("whole"))


def test_a_step_that_is_undone_is_read_again(project):
    configure(project, own("WholeBookmarked", sizes=[30]), model__fault="nan", train__steps=5)
    one_message(project.train(ok=False), "Non-finite values at step 4")
    configure(project, own("WholeBookmarked", sizes=[30]), train__steps=5)
    project.train("--resume")
    assert_same_weights(project.weights(), plain_loop(map(row, range(30)), 5), 1e-5)


@pytest.mark.parametrize("kind", ["Files", "Bookmarked"])
def test_a_rank_whose_part_has_ended_gets_its_samples_from_the_others(project, kind):
    configure(project, own(kind, sizes=[10, 4, 7]))
    for steps in (2, 5):
        project.train("--steps", steps, "--resume", "--nproc", 2)
    steps = steps_of(taken(project.folder))
    assert steps[:2] == [[0, 1, 2, 100, 101, 102], [3, 4, 5, 6, 7, 8]]
    assert steps[2:] == [[9, 200, 201, 202, 203, 204], [205, 206, 103, 0, 1, 2], [3, 4, 5, 100, 101, 102]]
    assert [record["epoch"] for record in project.records()] == [0, 0, 0, 0, 1]
    # The second part's last sample had been read, and not taken. Without a state, the 12 taken ones are read too.
    assert len(read_so_far(project.folder)) == 30 + 1 + (12 if kind == "Files" else 0)


def test_workers_take_turns_and_an_empty_part_is_passed_over(project):
    configure(project, own("Bookmarked", sizes=[9, 9, 9]), data__workers=2)
    for steps in (3, 5):
        project.train("--steps", steps, "--resume", "--nproc", 2)
    first, second = ([part[0] for part in parts] for parts in taken(project.folder))
    assert first == [0, 200, 3, 203, 206] and second == [100, 103, 106, 6, 0]


def test_a_resume_on_another_rank_count_keeps_the_parts(project):
    configure(project, own("Bookmarked", sizes=[11, 25]))
    found = []
    for steps, ranks in [(2, 2), (4, 1), (6, 3)]:
        project.train("--steps", steps, "--resume", "--nproc", ranks)
        found += itertools.chain(*steps_of(taken(project.folder)))
    assert sorted(found) == [*range(11), *range(100, 125)]


def test_a_resume_refuses_another_order_and_loses_nothing(project):
    configure(project, own("Unseeded"))
    project.train("--steps", 2)
    one_message(project.train("--resume", ok=False), "yields other samples than before the resume", "stream_order")
    assert project.saved() == [2]
    project.train("--resume", "--cfg-options", "train.accept=[stream_order]")


def test_an_error_in_reading_for_another_rank_stops_all(project):
    configure(project, own("Files", sizes=[20, 3], broken=7))
    done = project.train("--nproc", 2, ok=False)
    assert "a torn record" in done.stderr and project.saved() == [1]


@pytest.mark.parametrize(
    ("stream", "changes", "words"),
    [
        (own("ByRank"), {}, "yields other samples on one rank than on another"),
        (own("Files", sizes=[0]), {}, "data.train has no samples"),
        (own("Rows", count=0), {}, "data.train has no samples"),
        (own("Rows"), {"train__epochs": 2}, "train.epochs does not go with an iterable data.train"),
        (own("Rows"), {"data__on_error": "skip"}, "Catch that in its __iter__"),
        (own("Rows"), {"data__val": own("ByRank")}, "data.val yields other samples on one rank"),
    ],
)
def test_what_cannot_be_right_is_refused(project, stream, changes, words):
    configure(project, stream, **changes)
    one_message(project.train("--nproc", 2, ok=False), words)


def test_an_error_in_a_stream_names_the_sample_and_loses_nothing(project):
    configure(project, own("Rows", broken=14), data__workers=1)
    done = project.train("--nproc", 2, ok=False)
    assert "a torn record" in done.stderr and "sample 14 of data.train (Rows)" in done.stderr
    assert project.saved() == [2]


def test_a_stream_validates_with_each_sample_once(project):
    val = dict(plain=own("Rows", count=7), kept=own("Bookmarked", sizes=[3, 8]))
    configure(project, own("Rows"), data__val=val, evaluation=dict(metric=toy("MeanError"), every_steps=2))
    project.train("--nproc", 2, "--zero", 3)
    model = Net()
    model.load_state_dict(project.weights())
    batch = default_collate(list(map(row, range(7))))
    *_, last = scores = project.records(split="val")
    assert [(record["plain/samples"], record["kept/samples"]) for record in scores] == [(7, 11)] * 2
    assert last["plain/error"] == pytest.approx((model.predict(batch) - batch["y"]).abs().mean().item(), abs=1e-6)


def test_verify_plan_and_doctor_take_a_stream(project):
    configure(project, own("Bookmarked", sizes=[10, 4, 7]), model=toy("Net"), data__workers=1)
    assert "same" in project.zerotrain("verify", "toy.json", "--backend", "torch", "--zero", 3, "--nproc", 2).stdout
    assert json.loads(project.zerotrain("plan", "toy.json", "--json", "--backend", "torch").stdout)
    assert (
        "read the first 21 samples"
        in project.zerotrain("doctor", "toy.json", "--no-ranks", "--backend", "torch").stdout
    )


def as_json(index):
    return {key: torch.as_tensor(value).tolist() for key, value in row(index).items()}


def hugging_face(folder, **arguments):
    pytest.importorskip("datasets")
    for file in range(4):
        lines = (json.dumps(as_json(index)) + "\n" for index in range(100 * file, 100 * file + 6))
        (folder / f"part-{file}.jsonl").write_text("".join(lines))
    return own("hugging_face", pattern="part-*.jsonl", **arguments)


def web(folder, **arguments):
    webdataset = pytest.importorskip("webdataset")
    for file in range(4):
        with (folder / f"part-{file}.tar").open("wb") as out, webdataset.TarWriter(out) as writer:
            for index in range(100 * file, 100 * file + 6):
                writer.write({"__key__": str(index), "json": as_json(index)})
    return own("web", pattern="part-{0..3}.tar", **arguments)


@pytest.mark.parametrize(
    ("library", "arguments", "workers", "is_read_again"),
    [
        (hugging_face, {}, 2, False),
        (hugging_face, {"shuffled": True}, 0, True),
        (web, {}, 2, True),
        (web, {"by_node": False}, 0, True),
    ],
)
def test_the_libraries_streams_give_each_sample_once_a_pass_and_resume(
    project, library, arguments, workers, is_read_again
):
    configure(project, library(project.folder, **arguments), data__workers=workers, checkpoint__every_steps=5)
    project.train("--steps", 8, "--nproc", 2, env=OFFLINE)
    steps = steps_of(taken(project.folder))
    everything = [100 * file + i for file in range(4) for i in range(6)]
    assert sorted(itertools.chain(*steps[:4])) == sorted(itertools.chain(*steps[4:])) == everything
    done = project.train("--steps", 8, "--nproc", 2, "--resume", project.checkpoint(5), into="resumed", env=OFFLINE)
    assert steps_of(taken(project.folder)) == steps[5:] and "not exact" not in done.stdout + done.stderr
    assert ("is read again" in done.stdout) == is_read_again
    assert_same_weights(project.weights("resumed"), project.weights())
