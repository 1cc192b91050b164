"""An unstable run is `DIVERGED` however short or noisy it is, and a rise alone is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Linear, Status
from jaxgd.costs import least_squares
from tests.examples import LIMIT, MINIMUM, X, Y, line, regression


def test_a_lucky_first_row_does_not_make_a_run_diverge(dtype):
    options = {"batch_size": 1, "learning_rate": 0.001, "steps": 100, "over": {"seed": range(1000)}}
    runs = jaxgd.sweep(least_squares, Linear.zeros(3), *regression(200), **options)
    assert runs.history.cost[:, 0].min() < 1e-3 * runs.cost.min()
    assert (runs.status == Status.COMPLETED).all()


def test_no_lane_is_healthy_after_it_has_exploded(dtype):
    features, y = regression(60, 6)
    options = {"batch_size": 2, "steps": 100, "over": {"seed": range(500)}}
    runs = jaxgd.sweep(
        least_squares, Linear.zeros(6), features, y, learning_rate=[0.6, 1.1], **options
    )
    exploded = ~(runs.cost < 1000 * np.mean(y**2) / 2)
    assert exploded.sum() > 400
    assert (runs.status[exploded] == Status.DIVERGED).all()


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.5, "steps": 6},
        {"learning_rate": 0.5, "steps": 1},
        {"learning_rate": 0.363, "steps": 200, "batch_size": 3},
    ],
    ids=["six steps", "one step", "batches"],
)
def test_a_short_unstable_run_has_diverged(run, fast, options):
    assert run(line, (0, 0), X, Y, fast=fast, **options).status is Status.DIVERGED


@given(st.floats(0.1, 3).filter(lambda share: abs(share - 1) > 1e-3), st.sampled_from([2, 30]))
def test_the_limit_divides_the_verdicts_of_short_runs(fast, share, steps):
    options = {"learning_rate": share * LIMIT, "steps": steps, "fast": fast, "check": False}
    fit = jaxgd.minimize(line, (0.6, 0.4), X, Y, **options)
    assert fit.status is (Status.DIVERGED if share > 1 else Status.COMPLETED)


@pytest.mark.parametrize(("rate", "status"), [(0.6, Status.COMPLETED), (0.8, Status.DIVERGED)])
def test_momentum_has_its_own_limit(run, rate, status):
    # The heavy ball is stable below 1 + 0.9 times the plain limit, which is 0.685.
    fit = run(line, (0, 0), X, Y, optimizer=optax.sgd(rate, 0.9), steps=8)
    assert fit.status is status


@pytest.mark.parametrize("rate", [0.2, optax.linear_schedule(0, 0.2, 50)], ids=["fixed", "warm-up"])
def test_a_warm_start_may_climb_to_its_noise_floor(dtype, rate):
    features, y = regression(200)
    y = 1e-3 * y + features @ [1, 2, 3]
    start = jaxgd.linalg.ridge(features, y, 0)
    options = {"batch_size": 2, "steps": 40, "over": {"seed": range(200)}}
    runs = jaxgd.sweep(least_squares, start, features, y, optimizer=optax.sgd(rate), **options)
    assert runs.cost.min() > least_squares(start, features, y)
    assert (runs.status == Status.COMPLETED).all()


def test_adam_may_leave_an_exact_minimum(run):
    fit = run(line, MINIMUM, X, Y, optimizer=optax.adam(0.1), steps=3, batch_size=1)
    assert fit.cost > 1.05 / 36
    assert fit.status is Status.COMPLETED


def catapult(w):
    return (w[0] @ w[1]) ** 2 / 2000


def test_a_verdict_at_the_end_of_the_budget_does_not_stop_a_continuation(dtype):
    start = np.ones(1000), np.tile([1.0, -1], 500) + 0.003
    early = jaxgd.sweep(catapult, start, learning_rate=[0.1, 1.05], steps=20)
    whole = jaxgd.sweep(catapult, start, learning_rate=[0.1, 1.05], steps=300)
    later = jaxgd.sweep(catapult, early, steps=280)
    assert early.cost[1] > 10 * catapult(start)
    assert list(later.status) == list(whole.status) == [Status.COMPLETED] * 2
    assert later.cost[1] < 1e-8
    assert_allclose(later.params[0], whole.params[0], rtol=1e-4)


def test_a_run_that_is_still_unstable_stays_diverged_when_continued(fast):
    early = jaxgd.sweep(line, (0, 0), X, Y, learning_rate=[0.1, 0.5], steps=3, fast=fast)
    later = jaxgd.sweep(line, early, X, Y, steps=3, fast=fast)
    assert list(early.status) == list(later.status) == [Status.COMPLETED, Status.DIVERGED]
    assert list(later.steps) == [6, 6]


def test_an_optimizer_may_skip_the_batches_that_overflow():
    features, y = regression(40)
    features[7] = 1e5
    optimizer = optax.apply_if_finite(optax.adam(0.05), 100)

    def half(w, features, y):
        return jnp.mean(((features @ w - y).astype(jnp.float16) ** 2).astype(jnp.float32))

    def cost(w, features, y, rows):
        return half(w, features, y), {"rows": rows[:4]}

    options = {"optimizer": optimizer, "batch_size": 4, "steps": 60, "has_aux": True}
    fit = jaxgd.minimize(cost, np.ones(3), features, y, np.arange(40), **options)
    drawn, w = fit.history["rows"][:60].astype(int), jnp.ones(3)
    state = optimizer.init(w)
    for rows in drawn:
        updates, state = optimizer.update(jax.grad(half)(w, features[rows], y[rows]), state, w)
        w = optax.apply_updates(w, updates)
    assert state.total_notfinite == fit.state.total_notfinite == 6
    assert_allclose(fit.params, w, atol=2e-3)
