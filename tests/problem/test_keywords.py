"""A lane's settings reach everything that belongs to it."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Linear
from jaxgd.costs import least_squares
from tests.examples import assert_close, regression

GAINS = {"gain": [1.0, 2.0]}


def amplified(w, gain):
    return jnp.sum((gain * w - 1) ** 2)


def with_a_default(w, gain=1.0):
    return amplified(w, gain)


@pytest.mark.parametrize("options", [{"score": with_a_default}, {"record": {"c": with_a_default}}])
def test_an_observer_with_a_default_is_ambiguous(options):
    with pytest.raises(ValueError, match=r"remove the default.*functools\.partial"):
        jaxgd.sweep(with_a_default, np.zeros(1), over=GAINS, **options)


def test_both_remedies_for_the_ambiguity_work():
    def scores(score):
        return jaxgd.sweep(with_a_default, np.zeros(1), over=GAINS, score=score).score

    assert_allclose(scores(amplified), [0, 0], atol=1e-6)
    assert_allclose(scores(functools.partial(with_a_default, gain=1.0)), [0, 0.25], atol=1e-4)


@given(st.lists(st.floats(0.5, 3), min_size=3, max_size=3, unique=True))
def test_the_score_and_the_records_get_the_lanes_value(fast, gains):
    options = {"score": amplified, "record": {"again": amplified}, "steps": 5, "fast": fast}
    runs = jaxgd.sweep(amplified, np.zeros(1), over={"gain": gains}, **options)
    expected = (1 - 0.02 * np.square(gains)[:, None]) ** (2 * np.arange(6))
    assert_allclose(runs.history["again"], expected, rtol=1e-5)
    assert_allclose(runs.score, expected[:, -1], rtol=1e-5)


def test_a_validation_score_stays_unpenalised(fast):
    X, y = regression()
    score = functools.partial(least_squares, X=X[30:], y=y[30:])
    options = {"over": {"lam": [1.0, 50.0]}, "score": score, "fast": fast}
    runs = jaxgd.sweep(least_squares, Linear.zeros(3), X[:30], y[:30], **options)
    errors = runs.params.coef @ X[30:].T - y[30:]
    assert_allclose(runs.score, np.mean(errors**2, 1) / 2, rtol=1e-5)


def decaying(steps=1000):
    return optax.sgd(optax.linear_schedule(0.1, 0, steps))


def left_after(steps, horizon):
    return np.prod(1 - 0.2 * (1 - np.minimum(np.arange(steps) / horizon, 1)))


def test_an_optimizer_function_gets_the_lanes_steps():
    runs = jaxgd.sweep(with_a_default, 0.0, over={"steps": [5, 20]}, optimizer=decaying)
    assert_allclose(1 - runs.params, [left_after(5, 5), left_after(20, 20)], rtol=1e-5)


def test_a_continuation_keeps_the_first_calls_steps():
    def optimizer(steps):
        return decaying(2 * steps)

    first = jaxgd.minimize(with_a_default, 0.0, optimizer=optimizer, steps=10)
    later = jaxgd.minimize(with_a_default, first, optimizer=optimizer, steps=3)
    assert 1 - later.params == pytest.approx(left_after(13, 20), rel=1e-5)


def test_a_continued_lane_keeps_its_penalty(fast):
    X, y = regression()
    options = {"over": {"lam": [30.0, 90.0]}, "steps": 5, "learning_rate": 0.1, "fast": fast}
    runs = jaxgd.sweep(least_squares, Linear.zeros(3), X, y, **options)
    ridges = [np.linalg.solve(X.T @ X + lam * np.eye(3), X.T @ y) for lam in (30, 90, 1)]
    fit = jaxgd.minimize(least_squares, runs[0], X, y, fast=fast)
    assert_close(fit.params, ridges[0], 2e-4)
    assert fit.settings["lam"] == 30
    rates = jaxgd.sweep(least_squares, runs[1], X, y, learning_rate=[0.05, 0.1], fast=fast)
    assert_close(rates.params, [ridges[1]] * 2, 2e-4)
    bound = jaxgd.minimize(functools.partial(least_squares, lam=1.0), runs[0], X, y, fast=fast)
    assert_close(bound.params, ridges[2], 2e-4)


def test_a_continued_lane_keeps_its_optimizer_and_its_batches():
    data = least_squares, Linear.zeros(3), *regression()
    over = {"optimizer": [optax.adam, optax.rmsprop], "batch_size": [8], "eps": [0.1]}
    early, whole = (jaxgd.sweep(*data, over=over, steps=steps) for steps in (10, 20))
    later = jaxgd.minimize(least_squares, early[1], *data[2:], steps=10)
    assert_close(later.params, whole[1].params, 1e-6)


def test_rows_are_not_counted_in_data_of_unequal_lengths():
    def cost(w, data, n_rows):
        return (
            jnp.mean((data["x"] @ w - data["y"]) ** 2) + jnp.sum((w - data["prior"]) ** 2) / n_rows
        )

    X, y = regression(1000)
    with pytest.raises(ValueError, match=r"prior.* has 3 rows.*x.* has 1,?000 rows"):
        jaxgd.minimize(cost, np.zeros(3), {"x": X, "y": y, "prior": np.zeros(3)})


def test_a_billion_lanes_are_refused():
    with pytest.raises(ValueError, match="1,000,000,000"):
        jaxgd.sweep(with_a_default, 0.0, over={"seed": range(10**9)})


def test_a_faulty_cost_is_traced_a_few_times_for_each_axis():
    calls = []

    def faulty(w, a, b, c, d, e, f, g, h, i, j, k, m):
        calls.append(None)
        return jnp.ones(2) @ jnp.ones(3)

    with pytest.raises(TypeError, match="dot_general"):
        jaxgd.sweep(faulty, 0.0, over={name: [0.1, 0.2] for name in "abcdefghijkm"})
    assert len(calls) <= 3 * 12
