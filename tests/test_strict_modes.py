"""Healthy work runs under JAX's debugging flags, and leaves the process as it found it."""

import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from tests.examples import LIMIT, MINIMUM, X, Y, assert_close, line, regression


@pytest.fixture
def strict():
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        yield


def test_descent_runs(strict, fast):
    assert_close(jaxgd.minimize(line, (0, 0), X, Y, fast=fast).params, MINIMUM, 2e-4)
    runs = jaxgd.sweep(line, (0, 0), X, Y, learning_rate=[0.1, 0.3], fast=fast)
    assert_close(runs.best.params, MINIMUM, 2e-4)


def test_minibatches_run(strict):
    options = {"optimizer": optax.adam, "batch_size": 2, "steps": 300, "over": {"seed": [0, 1]}}
    assert (jaxgd.sweep(line, (0, 0), X, Y, **options).cost < 0.04).all()


def test_a_transformed_run_runs(strict):
    def slope(y):
        return jaxgd.minimize(line, (0.0, 0.0), X, y, learning_rate=0.3).params[1]

    assert_close(jax.jit(jax.grad(slope))(Y), [-0.5, 0, 0.5], 1e-3)


def test_the_closed_forms_run(strict):
    features, y = regression()
    exact = np.linalg.solve(features.T @ features + np.eye(3), features.T @ y)
    assert_close(jaxgd.linalg.ridge(features, y, 1), exact, 1e-9)
    assert_close(jax.jit(jaxgd.linalg.ridge)(features, y, 1), exact, 1e-5)
    assert_close(jaxgd.linalg.ridge_cv(features, y, [1.0]).model, exact, 1e-9)
    assert_close(jaxgd.linalg.ridge_cv(features, y, [1.0], folds=3).model, exact, 1e-9)
    bowl = jaxgd.analytic.quadratic(line, (0, 0), X, Y)
    assert_close(bowl.minimizer, MINIMUM, 1e-6)
    assert bowl.max_stable_rate == pytest.approx(LIMIT, rel=1e-4)


def test_no_array_that_a_jitted_cost_closed_over_stays_in_memory():
    def fit(value):
        A = jnp.full(1000, value)
        cost = jax.jit(lambda w: jnp.mean((w - A) ** 2))
        assert jaxgd.minimize(cost, 0.0).params == pytest.approx(value, rel=2e-4)
        return weakref.ref(A)

    arrays = [fit(value) for value in (1.0, 2.0, 3.0)]
    gc.collect()
    assert [array() for array in arrays] == [None] * 3


def test_logging_can_be_set_up_after_a_checkpointed_run(tmp_path):
    program = """
import logging, jaxgd
jaxgd.minimize(lambda w: w**2, 1.0, steps=1, checkpoint="run")
logging.basicConfig(filename="log")
logging.warning("written")
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
    assert "written" in (tmp_path / "log").read_text()
