"""The arithmetic of the benchmark, on a clock that the test moves."""

import types

import pytest

from zerotrain.bench import measure
from zerotrain.bench.measure import Effort, Measurement, Stopwatch
from zerotrain.bench.rows import summarise
from zerotrain.errors import TrainingError


def measured(monkeypatch, losses, effort):
    """Step n takes n seconds to load, and 10n, 100n and 1000n in the other phases, over two micro-batches."""
    now = [0.0]
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def batches():
        for n in range(1, len(losses) + 1):
            now[0] += n
            yield n

    def step(n, after):
        for phase, seconds in [("forward", 5), ("backward", 50)] * 2 + [("optimizer", 1000)]:
            now[0] += seconds * n
            after(phase)
        return losses[n - 1]

    return Stopwatch(effort).measure(step, batches(), parameters=1)


def test_warm_up_and_skipped_steps_are_dropped(monkeypatch):
    result = measured(monkeypatch, [9.0, 8.0, None, 6.0], Effort(steps=3, warmup=1))
    assert result.seconds == [dict(data=n, forward=10 * n, backward=100 * n, optimizer=1000 * n) for n in (2, 4)]
    assert (result.step_seconds, result.last_loss) == ([2222, 4444], 6.0)


def test_no_time_is_given_if_every_step_was_skipped(monkeypatch):
    with pytest.raises(TrainingError, match="Every timed step was skipped"):
        measured(monkeypatch, [1.0, None], Effort(steps=1, warmup=1))


def test_summary_of_a_worked_example():
    def repeat(steps, peak):
        return Measurement(1, [dict(data=0, forward=s - 1, backward=1, optimizer=0) for s in steps], peak, 1, None, 0.0)

    row = summarise([repeat([1, 2, 3, 4, 5], 70), repeat([6, 7, 8, 9, 10, 11], 50)])
    assert (row["step_seconds_median"], row["step_seconds_p90"], row["forward_seconds"]) == (6, 10, 5)
    assert row["step_seconds_spread"] == pytest.approx((8.5 - 3) / 6)
    assert (row["peak_host_bytes"], row["peak_device_bytes"]) == (70, None)
