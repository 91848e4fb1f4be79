"""The keys under which a checkpoint holds the states of the hooks and of the run's own parts."""

from fractions import Fraction
from types import SimpleNamespace

from tests.project import BASE
from zerotrain.config.read.resolving import check_config, override
from zerotrain.training.hooks import Hooks
from zerotrain.training.job.building import open_source
from zerotrain.training.job.progress import Progress
from zerotrain.training.job.schedules import Schedule
from zerotrain.training.run.states import States


class TorchScheduler:
    """A user's hook that is called like the run's own state."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def states_with(*hooks):
    config = check_config(override(BASE, {"schedule": dict(type="torch.optim.lr_scheduler:StepLR", step_size=2)}))
    job = SimpleNamespace(
        config=config,
        progress=Progress(),
        source=open_source(config, iter(range(100)), 1, 0),
        schedule=Schedule(config.schedule, 0.1, 10, Fraction(10)),
    )
    return States(job, Hooks(hooks))


def test_the_scheduler_and_the_stream_keep_their_stored_keys():
    values, _ = states_with().to_store()
    assert list(values) == ["TorchScheduler.0", "PlaceInStream.0"]


def test_a_hook_of_the_same_name_keeps_its_own_state():
    values, _ = states_with(TorchScheduler(7)).to_store()
    assert list(values) == ["TorchScheduler.0", "TorchScheduler.1", "PlaceInStream.0"]
    hook = TorchScheduler(0)
    states_with(hook).restore(values)
    assert hook.value == 7
