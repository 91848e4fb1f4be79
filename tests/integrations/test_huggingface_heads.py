"""A step split over ranks or micro-batches has the library's own gradient on the joined batch, or is refused."""

import importlib.util
import json

import pytest

from tests.integrations import transformers_heads as heads
from tests.quick import quick_python
from zerotrain.engine.backends import support
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import HuggingFaceModel

transformers = pytest.importorskip("transformers")

ACCEPTED = 'train.accept has "split_loss"'
NEED_SCIPY = set() if importlib.util.find_spec("scipy") else {*heads.MATCHED, *heads.REFUSED_MATCHED}
SLOW = {"semantic, ignoring 0", "semantic, with a second head", "masked image, in windows", "DETR, with masks"}
SLOW |= {"Deformable DETR", "RT-DETR", "MaskFormer", "denoising", "experts", "next sentence", "audio"}
SLOW |= {"YOLOS", "Conditional DETR", "semantic, binary", "load-balancing"}


def job(case, ranks=1, backend="torch", slow=False, steps=1, lr=100.0, **model):
    """The one large step keeps the gradient well above the rounding of the weights."""
    engine = dict(backend=backend, zero=3) if ranks > 1 else dict(backend=backend, zero=0, accumulate=2)
    name = " ".join([case, str(ranks), backend, *model])
    settings = dict(
        engine=engine, model=model, steps=steps, lr=lr, accepts=case in heads.REFUSED | heads.REFUSED_MATCHED
    )
    return dict(name=name, case=case, ranks=ranks, slow=slow or case in SLOW, **settings)


EXACT = [job(case) for case in heads.EXACT | heads.MATCHED if case != "semantic, with BatchNorm"]
EXACT += [job(case, 2) for case in ("CTC, sum", "DETR, half without objects", "semantic, with BatchNorm")]
EXACT += [job("Deformable DETR, half without objects", 2)]
EXACT += [job("question answering", 2, slow=True), job("DETR", 2, slow=True, with_accelerate=True)]
CHECKPOINTED = [
    job(case, 2, backend, slow=(case, backend) != ("causal", "torch"), steps=3, lr=0.05, gradient_checkpointing=True)
    for backend in filter(support.is_installed, support.BACKENDS)
    for case in ("causal", "seq2seq", "image", "CTC, mean")
]
REFUSED = [job(case) for case in heads.REFUSED | heads.REFUSED_MATCHED]


def each(jobs):
    def marks(one):
        return [pytest.mark.slow] * one["slow"] + [pytest.mark.skip("needs scipy")] * (one["case"] in NEED_SCIPY)

    return pytest.mark.parametrize("job", [pytest.param(one, id=one["name"], marks=marks(one)) for one in jobs])


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    """A job's relative errors and its log. One process trains the jobs of all selected tests."""
    folder = tmp_path_factory.mktemp("heads")
    selected = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    jobs = [item.callspec.params["job"] for item in selected if not item.get_closest_marker("skip")]
    quick_python("-m", "tests.integrations.joined_batch", folder, json.dumps(jobs))
    errors = json.loads((folder / "errors.json").read_text())
    return lambda job: (errors[job["name"]], (folder / f"{job['name']}.0.log").read_text())


@each(EXACT)
def test_the_parts_add_up_to_the_joined_batch(trained, job):
    errors, _ = trained(job)
    assert errors["loss"] < 1e-5 and errors["gradient"] < 5e-5


@each(CHECKPOINTED)
def test_the_librarys_gradient_checkpointing_at_stage_3(trained, job):
    errors, log = trained(job)
    assert errors["loss"] < 1e-5 and errors["gradient"] < 1e-4
    assert "A layer ran again during backward" in log


@each(REFUSED)
def test_a_gradient_that_depends_on_the_split_has_to_be_accepted(trained, job):
    errors, log = trained(job)
    assert errors["gradient"] > 1e-4
    assert any(ACCEPTED in line and job["case"] in line for line in log.splitlines())


def built(case, folder, **settings):
    architecture, config, _ = heads.CASES[case]
    getattr(transformers, architecture).config_class(**config).save_pretrained(folder)
    return HuggingFaceModel(str(folder), architecture, pretrained=False, **settings)


def test_a_loss_that_is_not_what_its_task_suggests_is_found_out(tmp_path):
    batch, usual = heads.Samples.collate(heads.Samples("causal")), built("causal", tmp_path).original.loss_function
    for reason, loss in {
        "a mean over 20 labels where zerotrain counted 16": lambda logits, labels, **rest: usual(
            logits, labels, shift_labels=labels, **rest
        ),
        "a term that is not a mean over the labels": lambda logits, **rest: usual(logits, **rest) + logits.mean(),
    }.items():
        model = built("causal", tmp_path)
        model.original.loss_function = loss
        assert model.depends_on_split is None
        model(batch)
        assert reason in model.depends_on_split


def test_errors_name_the_way_out(tmp_path, tiny):
    samples, model = heads.Samples("question answering"), built("question answering", tmp_path)
    batch = samples.collate(samples)
    with pytest.raises(InputError, match='needs "start_positions"'):
        model.loss_weight({"input_ids": batch["input_ids"]})
    model.original.register_forward_hook(lambda _module, _inputs, output: dict(output, loss=2 * output.loss))
    with pytest.raises(InputError, match="not the sum of start_loss and end_loss"):
        model(batch)
    with pytest.raises(InputError, match="`collate"):
        built("YOLOS", tmp_path).loss_weight({"labels": {"class_labels": batch["input_ids"]}})
    with pytest.raises(InputError, match=r"engine\.recompute"):
        HuggingFaceModel(str(tiny / "resnet"), gradient_checkpointing=True)
