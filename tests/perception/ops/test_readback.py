import torch

from zerotrain.perception.ops.readback import together


def echo(*questions):
    answers = []
    for question in questions:
        answers.append((yield torch.tensor(question, dtype=torch.long)))
    return answers


def test_each_job_gets_its_own_answers_from_shared_reads(monkeypatch):
    reads = []
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tolist(tensor)) or reads[-1])
    nested = together.steps([echo([1, 2], [3]), echo()])
    results = together([echo([4]), nested, echo([], [5, 6], [7])])
    assert results == [[[4]], [[[1, 2], [3]], []], [[], [5, 6], [7]]]
    assert reads == [[4, 1, 2], [3, 5, 6], [7]]
