"""Where the rules run changes no verdict: in NumPy, compiled with the steps, or as on a GPU."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status
from jaxgd.core.tuning import ACCELERATOR, tuned

pytestmark = pytest.mark.usefixtures("own_tuning")
COMPILED = pytest.mark.parametrize("changes", [{}, ACCELERATOR], ids=["cpu", "accelerator"])
ON_HOST = {"host_operations": 0, "host_parameters": 2**16}


def valley(w):
    """Its minima are a curve, which takes the probes. Its logarithm ends at 3."""
    return (w[0] * w[1] - 1) ** 2 + (w[2] - 2) ** 2 + 1e-9 * jnp.log(3 - w[2])


def assert_same(run, changes):
    with tuned(**ON_HOST):
        expected = run()
    with tuned(**changes):
        runs = run()
    assert_array_equal((runs.status, runs.steps), (expected.status, expected.steps))
    assert_allclose(runs.params[runs.healthy], expected.params[runs.healthy], rtol=1e-4)
    assert_allclose(runs.history.cost, expected.history.cost, rtol=1e-3, atol=1e-7)
    return runs


@COMPILED
def test_runs_to_convergence(changes):
    options = {"learning_rate": [1e-5, 0.01, 0.1, 0.9], "max_steps": 1000}
    runs = assert_same(lambda: jaxgd.sweep(valley, np.array([0.5, 1, 0]), **options), changes)
    assert runs.status.tolist() == [Status.MAX_STEPS, *[Status.CONVERGED] * 2, Status.NON_FINITE]
    assert_allclose(runs.params[1:3, :2].prod(1), 1, rtol=1e-3)


@COMPILED
def test_minibatches_with_early_stopping(changes):
    def run():
        options = {"score": lambda w: abs(w - 1), "patience": 20, "batch_size": 3, "steps": 300}
        options |= {"learning_rate": [1e-3, 0.03], "optimizer": optax.adam}
        return jaxgd.sweep(lambda w, x: jnp.mean((w - x) ** 2), 0.0, np.arange(7.0), **options)

    runs = assert_same(run, changes)
    assert runs.steps[1] < runs.steps[0] == 300
