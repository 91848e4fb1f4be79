"""Plain scripts that cannot have their result on several ranks, and the words that each is refused with."""

from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from tests.own_loop.scripts import CLASSES, Net, loader_of, samples, sgd, train

REFUSED = {}


def refused(*words, **settings):
    def register(function):
        function.words = words
        function.settings = settings
        REFUSED[function.__name__] = function
        return function

    return register


def with_loss(name, loss_of, *words):
    def run(move):
        model = Net()
        train(move, model, lambda x, y: loss_of(model, x, y))

    run.__name__ = name
    refused(*words)(run)


with_loss("contrastive", lambda model, x, y: (model(x) @ model(-x).T).logsumexp(1).mean(), "compares the samples")
with_loss("root_of_a_mean", lambda model, x, y: model(x).square().mean().sqrt(), "applies sqrt", "global_mean")
with_loss("norm_of_the_batch", lambda model, x, y: model(x).norm(), "of the whole batch")
with_loss("count_or_constant", lambda model, x, y: model(x).square().sum() / 7, "multiply by 1 / 7")
with_loss("spread_of_the_batch", lambda model, x, y: model(x).std(0).mean(), "a statistic of them")
with_loss("square_of_the_mean", lambda model, x, y: model(x).mean(-2).square().sum(), "a statistic of them")
with_loss("hardest_sample", lambda model, x, y: model(x).sum(1).topk(1).values.mean(), "a statistic of them")
with_loss("times_a_reciprocal", lambda model, x, y: model(x).square().sum() * (1 / len(x)), "divide by it")
with_loss("many_numbers", lambda model, x, y: model(x), "one number", "shape")
with_loss("no_gradient", lambda model, x, y: model(x).detach().mean(), "has no gradient")


@refused("refused.py, line", "F.cross_entropy(model(x), y).backward()", "write engine.backward(loss)")
def backward_left_in(move):
    model = Net()
    for x, y in move(model, sgd(model)).prepare(loader_of()):
        F.cross_entropy(model(x), y).backward()


@refused("before the last engine.backward", "Add the losses up", stages=(3,))
def two_losses_of_one_pass(move):
    model = Net()
    engine = move(model, sgd(model))
    for x, _ in engine.prepare(loader_of()):
        for loss in [model(x).mean(), model(-x).mean()]:
            engine.backward(loss)


@refused("different changes to", ".grad")
def clipped_on_one_rank(move):
    model = Net()
    optimizer = sgd(model)
    engine = move(model, optimizer)
    for x, _ in engine.prepare(loader_of()):
        engine.backward(model(x).mean())
        if move.rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()


@refused("Some ranks have come to engine.backward", "a rank's own loss")
def skipped_on_one_rank(move):
    model = Net()
    optimizer = sgd(model)
    engine = move(model, optimizer)
    for x, _ in engine.prepare(loader_of()):
        loss = model(x).mean()
        if move.rank == 0:
            engine.backward(loss)
        optimizer.step()


@refused("shift.grad is not what it would be", "optimizer does not have")
def clipped_beyond_the_optimizer(move):
    model = Net()
    engine = move(model, sgd(model.head))
    engine.backward(model(move.to_device(samples().tensors[0])).mean())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@refused("not the wrapped model's", "ModuleList([model, criterion])")
def second_optimizer(move):
    model = Net()
    criterion = move.to_device(nn.Linear(CLASSES, 1))
    train(move, model, lambda x, y: criterion(model(x)).mean())
    sgd(criterion).step()


@refused("another wrapped model", "ModuleList")
def two_engines(move):
    first = Net()
    second = nn.Sequential(nn.Linear(CLASSES, 1))
    move(first, sgd(first))
    train(move, second, lambda x, y: second(first(x)).mean())


@refused("called on the results of another wrapped one", "ModuleList")
def two_engines_and_one_loss(move):
    first = Net()
    second = nn.Sequential(nn.Linear(CLASSES, 1))
    optimizer = sgd(second)
    move(second, optimizer)
    train(move, first, lambda x, y: second(first(x)).mean())
    optimizer.step()


@refused("used up the scaled gradient", "zero_grad", precision="fp16", loss_scale=2, stages=(1,))
def never_cleared_in_fp16(move):
    model = Net()
    optimizer = sgd(model)
    engine = move(model, optimizer)
    for x, _ in engine.prepare(loader_of()):
        engine.backward(model(x).float().mean())
        optimizer.step()


@refused("DistributedSampler", stages=(1,))
def shared_out_twice(move):
    model = Net()
    move(model, sgd(model)).prepare(DataLoader(samples(), sampler=DistributedSampler(samples())))


@refused("first 1 batches are not those", "stream_order", stages=(1,))
def resumed_with_another_batch_size(move):
    model = Net()
    engine = move(model, sgd(model))
    next(iter(engine.prepare(loader_of())))
    engine.save(move.folder / "saved")
    model = Net()
    engine = move(model, sgd(model))
    engine.load(move.folder / "saved")
    next(iter(engine.prepare(DataLoader(samples(), batch_size=4))))
