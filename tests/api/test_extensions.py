"""A solver, a kind of data and a fast path each need only their own code, and one registration."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import jaxgd
from jaxgd import Status, fastpaths, solvers
from jaxgd.core.pytrees import pytree
from jaxgd.core.vectors import flatten, unflatten
from jaxgd.loop.task import Kernel
from jaxgd.problem import data
from jaxgd.problem.data.base import Inputs, PerLane
from jaxgd.solvers.base import Solver, Update
from tests.examples import regression
from tests.saving import folders_left_by_kills

X, y = regression()


def robust(w, X, y):
    return jnp.mean(jnp.logaddexp(X @ w - y, y - X @ w)) + jnp.sum(w**2) / 4


@pytree
class Newton(Solver):
    def init(self, params, settings):
        return None

    def step(self, cost, params, state):
        value, gradient, _ = cost.evaluate(params)
        hessian = jax.jacfwd(cost.gradient)(flatten(params), params)
        change = unflatten(-jnp.linalg.solve(hessian, flatten(gradient)), params)
        return Update(change, state, value, rate=0.0)


class NewtonMethod(NamedTuple):
    rate: Any = None
    is_plain_descent: bool = False

    def name(self, params, cost):
        return "own"

    def stage(self, params, cost):
        return Newton()

    def definition(self, params, settings):
        return "newton"


def test_a_solver_runs_alone_in_lanes_under_grad_and_from_a_checkpoint(monkeypatch, tmp_path):
    def choose(call):
        return NewtonMethod() if call.options.optimizer == "newton" else None

    def run(y=y, **options):
        return jaxgd.minimize(robust, np.zeros(3), X, y, optimizer="newton", **options)

    monkeypatch.setattr(solvers, "SOLVERS", [choose])
    fit, folders = folders_left_by_kills(run, tmp_path, 2)
    peer = minimize(jax.jit(robust), np.zeros(3), (X, y), jac=jax.jit(jax.grad(robust)), tol=1e-7)
    assert_allclose(fit.params, peer.x, atol=1e-3)
    assert fit.steps <= 8
    assert fit.solver == "own"
    assert_array_equal(run(checkpoint=folders[0]).params, fit.params)
    runs = jaxgd.sweep(robust, np.zeros(3), X, y, optimizer="newton", over={"seed": [0, 1]})
    assert_allclose(runs.params, [fit.params] * 2, rtol=1e-5)
    slope = jax.grad(lambda scale: run(scale * y).params[0])(1.0)
    assert slope == pytest.approx(
        float(run(1.05 * y).params[0] - run(0.95 * y).params[0]) * 10, 0.03
    )


def test_each_lane_can_have_data_of_its_own(monkeypatch):
    def choose(call, settings):
        return PerLane(call.data), Inputs(settings, np.arange(call.lanes, dtype=np.int32))

    monkeypatch.setattr(data, "KINDS", [choose])
    targets = np.stack([y, 100 - y, X[:, 0]])
    runs = jaxgd.sweep(
        lambda w, y: jnp.mean((X @ w - y) ** 2), np.zeros(3), targets, learning_rate=[0.1] * 3
    )
    assert (runs.status == Status.CONVERGED).all()
    assert_allclose(runs.params, np.linalg.lstsq(X, targets.T)[0].T, rtol=2e-3, atol=2e-4)


@pytree
class Doubled(Kernel):
    """It changes the answer, which no real kernel may, to show that it ran."""

    def fused(self, cost, with_value):
        return lambda *args: (2 * cost(*args)[0], {})


def test_a_fast_path_gives_the_steps_their_cost(monkeypatch):
    monkeypatch.setattr(fastpaths, "FAST_PATHS", [lambda p, _: p.on_path("own", kernel=Doubled())])
    fit = jaxgd.minimize(lambda w: 3 * w, 0.0, learning_rate=1, steps=2)
    assert (fit.path, fit.params) == ("own", -12)


@pytest.mark.parametrize("name", ["stream", "variant"])
def test_no_name_of_an_axis_is_jaxgds_own(name, fast):
    def cost(w, x, stream=0.0, variant=0.0):
        return jnp.mean((w - x - stream - variant) ** 2) / 2

    options = {"batch_size": 2} if name == "stream" else {}
    over, x = {name: [1.5, -2.5], "seed": [0, 1]}, np.zeros(5000)
    runs = jaxgd.sweep(cost, 0.0, x, over=over, learning_rate=1, steps=3, fast=fast, **options)
    assert_allclose(runs.params, [1.5, 1.5, -2.5, -2.5], rtol=1e-5)
