"""Which kernel a call would get on a Hopper GPU. To be chosen, it has to lower for CUDA."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgd import Linear, costs
from jaxgd.api.planning import plan
from jaxgd.core.precision import accurate_products
from jaxgd.core.vectors import take
from jaxgd.fastpaths import fastest
from jaxgd.problem.call import Call
from jaxgd.problem.options import Options

pytestmark = pytest.mark.filterwarnings("error:jaxgd's .* kernel")


@pytest.fixture
def path(tune, monkeypatch):
    monkeypatch.setattr("jaxgd.fastpaths.gpu.trial.compare", lambda *_: None)
    tune(hopper=True)

    @accurate_products()
    def path(n, d, lanes=1, cost=costs.logistic, start=None, corner=1.0, **options):
        X, y = np.ones((n, d), np.float32), np.ones(n, np.float32)
        X[0, 0] = corner
        start = Linear.zeros(d, intercept=True) if start is None else start
        call = Call(cost, start, (X, y), Options(**{"optimizer": "sgd"} | options))
        planned = plan(call, np.arange(1))
        planned = dataclasses.replace(planned, inputs=take(planned.inputs, np.zeros(lanes, int)))
        return fastest(planned, lambda _: None).path

    return path


@pytest.mark.parametrize(
    ("n", "d", "lanes", "options", "expected"),
    [
        (77, 5, 3, {"optimizer": optax.adam}, "whole_loop"),
        (400_003, 22, 1, {"steps": 9}, "one_pass"),
        (5001, 9, 500, {"steps": 9}, "many_lanes"),
        (9000, 5, 99, {"cost": costs.least_squares, "steps": 999}, "quadratic+whole_loop"),
    ],
)
def test_each_kernel_lowers(path, n, d, lanes, options, expected):
    cost = functools.partial(costs.logistic, lam=1.0)
    assert path(n, d, lanes, **{"cost": cost, **options}) == expected


def matrix_cost(W, X, y):
    return jnp.mean(jnp.tanh(X @ W))


@pytest.mark.parametrize(
    "case",
    [
        {"fast": False},
        {"batch_size": 7, "steps": 9},
        {"optimizer": optax.polyak_sgd},
        {"cost": costs.linear_model(lambda z, y: jnp.sin(z - y))},
        {"cost": matrix_cost, "start": jnp.ones((5, 2))},
        {"n": 30_000},
    ],
    ids=lambda case: next(iter(case)),
)
def test_the_rest_is_left_to_xla(path, case):
    assert path(**{"n": 77, "d": 5, **case}) == "loop"


@pytest.mark.parametrize("corner", [1e9, np.inf, np.nan])
def test_the_tensor_cores_get_no_column_that_they_would_blur(path, corner):
    assert path(5001, 9, 500, corner=corner, steps=9) == "loop"
