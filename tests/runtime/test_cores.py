"""Sweeps that a CPU's threads share: as batches under XLA, or as blocks of a SIMD kernel."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from benchmarks.kills import identical
from jaxgd import Status
from jaxgd.runtime.lanes.executor import Executor
from tests import saving
from tests.examples import assert_close, network_cost, network_start, regression

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="threads are for a CPU")
H, y = regression()


@pytest.fixture
def batches(monkeypatch, tune):
    """Gives three cores to any sweep, and notes each batch's thread and size."""
    seen, advance = set(), Executor.advance

    def noted(self, batch, *limits):
        helped = threading.current_thread() is not threading.main_thread()
        seen.add((helped, len(batch.rows)))
        return advance(self, batch, *limits)

    monkeypatch.setattr(Executor, "advance", noted)
    tune(cores=3, thread_operations=1, simd_thread_operations=0)
    return seen


@pytest.fixture(params=["xla", "lanes", "rows"])
def shared_out(request, tune, batches):
    tune(**{"simd_bytes": 0} if request.param == "xla" else {"simd_slots": request.param})
    yield
    assert ((True, 3) if request.param == "xla" else (False, 8)) in batches


def held_out(params):
    return network_cost(params, *regression(rows=60))


# 300 steps outlast two windows of shuffled epochs, and 8 lanes leave a batch to be padded.
TRAINING = {"optimizer": optax.adam, "batch_size": 16, "steps": 300, "score": held_out}


def study(**options):
    over = {"learning_rate": [1e-4, 1e-3, 0.003, 0.01], "seed": [0, 7]}
    return jaxgd.sweep(network_cost, network_start, H, y, over=over, **TRAINING, **options)


def test_every_lane_equals_its_single_run(shared_out):
    runs, pruned = study(), study(prune=True)
    for lane in runs:
        alone = jaxgd.minimize(network_cost, network_start, H, y, **lane.settings, **TRAINING)
        for name in ("params", "cost", "score", "history"):
            assert_close(getattr(lane, name), getattr(alone, name), 1e-4)
    assert sorted(pruned.steps) == [19] * 4 + [38] * 2 + [300] * 2
    for lane, whole in zip(pruned, runs, strict=True):
        assert_close(lane.history.cost, whole.history.cost[: lane.steps + 1], 1e-5)
        assert lane.score == pytest.approx(float(held_out(lane.params)), rel=1e-5)


def test_chunks_and_kills_change_no_bit(shared_out, tmp_path):
    expected = study(prune=True)
    runs, folders = saving.folders_left_by_kills(
        lambda **options: study(prune=True, **options), tmp_path, 101
    )
    assert identical(runs, expected)
    for folder in folders[::2]:
        assert identical(study(prune=True, checkpoint=folder), expected)


def test_ctrl_c_leaves_the_lanes_at_one_step(shared_out):
    stop = saving.after_each_chunk(saving.press_ctrl_c)
    with saving.chunks_of(48), stop, pytest.raises(jaxgd.Interrupted) as caught:
        study()
    assert caught.value.result.steps.tolist() == [48] * 8


def ledge(w):
    """Its minimum is at 2, and it is not finite past 3. Going down, it falls without end."""
    return (w[0] - 2) ** 2 + jnp.sqrt(1 + w[1]) + 1e-9 * jnp.log(3 - w[0])


@pytest.mark.parametrize(
    ("cost", "verdicts"),
    [
        (lambda w: jnp.sum(jnp.cosh(w - 1)), {"CONVERGED", "MAX_STEPS", "DIVERGED"}),
        (ledge, {"NON_FINITE", "MAX_STEPS"}),
    ],
)
def test_each_lane_gets_the_verdict_of_its_single_run(shared_out, cost, verdicts):
    rates, start = [1e-5, 0.002, 0.005, 0.01, 0.03, 0.1, 0.4, 9], np.zeros(2)
    runs = jaxgd.sweep(cost, start, learning_rate=rates, max_steps=2000)
    assert {Status(status).name for status in runs.status} == verdicts
    for rate, lane in zip(rates, runs, strict=True):
        alone = jaxgd.minimize(cost, start, learning_rate=rate, max_steps=2000, check=False)
        assert (lane.status, lane.steps) == (alone.status, alone.steps)
        np.testing.assert_allclose(lane.history.cost, alone.history.cost, rtol=1e-3)


def test_threads_keep_the_settings_of_the_caller(batches, tune):
    tune(simd_bytes=0)
    rates = np.geomspace(1e-12, 1e-10, 9)
    with jax.enable_x64(True):
        runs = jaxgd.sweep(lambda w: 3 * w, 1.0, learning_rate=rates, steps=10)
    np.testing.assert_allclose(1 - runs.params, 30 * rates, rtol=1e-3)
    assert batches == {(True, 3)}


def test_a_cost_that_calls_python_stays_on_one_thread(batches):
    def cost(w):
        scale = jax.pure_callback(lambda: np.float32(3), jax.ShapeDtypeStruct((), np.float32))
        return scale * w

    rates = np.geomspace(0.01, 0.1, 9)
    runs = jaxgd.sweep(cost, 0.0, learning_rate=rates, steps=10)
    np.testing.assert_allclose(runs.params, -30 * rates, rtol=1e-5)
    assert batches == {(False, 9)}
