"""Which kernel a call would get on a Hopper GPU. To be chosen, it has to lower for CUDA."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgd import Linear, costs
from jaxgd.core.precision import accurate_products
from jaxgd.descent.fastpaths import fusion
from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.options import Options
from jaxgd.descent.planning.plan import plan
from jaxgd.descent.runtime.devices import Layout


@pytest.fixture
def path(monkeypatch):
    monkeypatch.setattr(fusion, "_on_one_hopper", lambda *_: True)

    @accurate_products()
    def path(n, d, lanes=1, cost=costs.logistic, start=None, corner=1.0, **options):
        X, y = np.ones((n, d), np.float32), np.ones(n, np.float32)
        X[0, 0] = corner
        start = Linear.zeros(d, intercept=True) if start is None else start
        call = Call(cost, start, (X, y), Options(**options))
        planned = plan(call)
        settings = {name: np.repeat(value, lanes) for name, value in planned.settings.items()}
        planned = dataclasses.replace(planned, settings=settings)
        return fusion.fused(call, planned, Layout(), {}).reported_path

    return path


@pytest.mark.usefixtures("mosaic")
@pytest.mark.parametrize(
    ("n", "d", "lanes", "options", "expected"),
    [
        (77, 5, 3, {"optimizer": optax.adam}, "whole_loop"),
        (400_003, 22, 1, {"steps": 9}, "one_pass"),
        (5001, 9, 500, {"steps": 9}, "many_lanes"),
    ],
)
def test_each_kernel_lowers(path, n, d, lanes, options, expected):
    assert path(n, d, lanes, functools.partial(costs.logistic, lam=1.0), **options) == expected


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


@pytest.mark.usefixtures("mosaic")
@pytest.mark.parametrize("corner", [1e9, np.inf, np.nan])
def test_the_tensor_cores_get_no_column_that_they_would_blur(path, corner):
    assert path(5001, 9, 500, corner=corner, steps=9) == "loop"
