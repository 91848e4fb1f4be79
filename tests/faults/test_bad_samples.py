import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import toy
from tests.project import assert_same_weights, one_message
from zerotrain.data.fetcher import Draw, Fetcher


class Files(toy.Points):
    """The bad samples are files that are cut short."""

    def __init__(self, bad, count=30, folder=None):
        super().__init__(count)
        self.bad, self.folder = set(bad), folder

    def __getitem__(self, i):
        if i in self.bad:
            if self.folder:
                open(f"{self.folder}/{i}.bin", "a").close()  # noqa: PTH123
            raise EOFError("cut short")
        return super().__getitem__(i)


def files(project, bad, **more):
    return dict(type=f"{__name__}:Files", bad=bad, folder=str(project.folder), **more)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_error_names_the_set_the_index_the_file_and_the_rank(project, workers):
    project.configure({"data.train": files(project, [16]), "data.shuffle": False, "data.workers": workers})
    error = project.train("--nproc", 2, ok=False).stderr
    assert "sample 16 of data.train (Files) on rank 1" in error and "16.bin" in error
    assert "EOFError: cut short" in error and "in __getitem__" in error
    assert project.saved() == [2]


def test_replacements_depend_on_neither_ranks_nor_workers_nor_resumes(project):
    project.configure({"data.train": files(project, [3, 16]), "data.on_error": "skip", "train.steps": 10})
    done = project.train(into="alone")
    assert done.stdout.count("sample 16 of data.train") == done.stdout.count("sample 3 of data.train") == 2
    project.train("--nproc", 3, "--steps", 4)
    project.train("--nproc", 2, "--resume", "--cfg-options", "data.workers=1")
    assert_same_weights(project.weights(), project.weights("alone"), 1e-5)
    for run in ("run", "alone"):
        assert sum(record["bad_samples"] for record in project.records(run)) == project.info(run)["bad_samples"] == 4
    assert "16.bin" in (project.run / "logs" / "rank0.log").read_text()


@pytest.mark.parametrize(
    ("count", "bad", "ok"), [(100, 9, True), (100, 10, False), (1200, 12, True), (1200, 13, False)]
)
def test_more_than_a_hundredth_of_an_epoch_and_at_least_ten_stop_the_run(project, count, bad, ok):
    data = files(project, [i * (count // bad) for i in range(bad)], count=count)
    project.configure({"data": dict(train=data, on_error="skip", shuffle=False, batch_size=count // 4)})
    project.train("--steps", 2)
    done = project.train("--resume", "--steps", 8, ok=ok)
    if ok:
        assert project.info()["bad_samples"] == 2 * bad
    else:
        one_message(done, f"{bad} of the {count:,} samples", "epoch 0")
        assert project.saved()[-1] == 3


def test_a_validation_sample_is_never_replaced(project):
    project.configure({"data.val": files(project, [7], count=8), "data.on_error": "skip"})
    assert "sample 7 of data.val" in project.train(ok=False).stderr
    assert project.saved() == [4]


@given(
    st.sets(st.integers(0, 29), max_size=10), st.lists(st.integers(0, 29), min_size=1, max_size=6), st.integers(0, 9)
)
def test_only_bad_samples_are_replaced_and_each_whatever_its_batch(bad, indices, epoch):
    fetcher = Fetcher(Files(bad), seed=1, skip=True)
    together = fetcher.fetch([Draw(epoch, i) for i in indices])
    assert together.samples == [fetcher.fetch([Draw(epoch, i)]).samples[0] for i in indices]
    assert together.batch["index"].tolist() == together.samples and not bad & set(together.samples)
    assert [new != old for new, old in zip(together.samples, indices, strict=True)] == [i in bad for i in indices]
    assert len(together.replaced) == sum(i in bad for i in indices)
