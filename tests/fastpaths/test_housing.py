"""The main job on real data: California housing, on the fast path, against the closed form."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from benchmarks.datasets import housing, standardise
from jaxgd import Status
from tests.examples import assert_close, tolerance

START = {"w": np.zeros(8), "b": 0.0}


def cost(params, X, y):
    return 0.5 * jnp.mean((X @ params["w"] + params["b"] - y) ** 2)


@pytest.fixture(scope="module")
def table(data):
    X, y = housing()
    assert len(y) == 20_433
    model = jaxgd.linalg.ridge(standardise(X), y, 0, intercept=True)
    return standardise(X), y, {"w": model.coef, "b": model.intercept}


def test_the_sweep_agrees_with_the_theory_and_with_ridge(table, dtype):
    X, y, answer = table
    runs = jaxgd.sweep(cost, START, X, y, learning_rate=np.geomspace(1e-4, 10, 128))
    assert runs.path.startswith("quadratic")
    assert list(runs.status == Status.DIVERGED) == [False] * 95 + [True] * 33
    assert runs.best.settings["learning_rate"] == pytest.approx(0.502097, abs=1e-6)
    assert_close(runs.best.params, answer, tolerance(dtype))

    exact = jaxgd.analytic.quadratic(cost, START, X, y)
    assert exact.condition_number == pytest.approx(263.36, rel=2e-4)
    assert exact.max_stable_rate == pytest.approx(0.511864, abs=2e-6)
    assert exact.optimal_rate == pytest.approx(0.509928, abs=2e-6)


@pytest.mark.parametrize(("rate", "steps"), [(0.01, 47_257), (0.5099281, 925)])
def test_steps_to_an_error_of_one_in_ten_thousand(table, float64, rate, steps):
    X, y, answer = table
    runs = jaxgd.sweep(cost, START, X, y, learning_rate=rate, over={"steps": [steps - 1, steps]})
    misses = np.c_[runs.params["w"] - answer["w"], runs.params["b"] - answer["b"]]
    errors = np.linalg.norm(misses, axis=1) / np.linalg.norm(np.r_[answer["w"], answer["b"]])
    assert errors[0] > 1e-4 >= errors[1]
