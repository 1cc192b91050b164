"""A failure says what happened and what to change, and bad input is refused before any step."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from benchmarks.datasets import housing
from jaxgd import ConvergenceError, Linear, Status, costs
from tests.examples import LIMIT, X, Y, form, line


def failure(*args, optimizer="sgd", **options):
    with pytest.raises(ConvergenceError) as caught:
        jaxgd.minimize(*args, optimizer=optimizer, **options)
    return caught.value


def test_divergence_gives_the_limit(fast):
    error = failure(line, (0, 0), X, Y, learning_rate=0.5, fast=fast)
    assert str(error).startswith(
        f"diverged at step {error.result.steps}: "
        f"learning rate 0.5 is above this cost's limit of {LIMIT}."
    )
    assert error.result.status is Status.DIVERGED


def test_raw_housing_is_told_to_scale(data):
    message = str(failure(costs.least_squares, Linear.zeros(8, intercept=True), *housing()))
    for words in ("limit of 1.2833e-07", "condition number is 2.6e+11", "standardising"):
        assert words in message


@pytest.mark.parametrize(
    ("diagonal", "start", "rate", "words"),
    [
        ([1, 1], (1, 0), 2, "oscillates, because learning rate 2 .* limit of 2"),
        ([2, -2], (1, 0), 0.01, "saddle"),
        ([2, -2], (1, 1), 0.01, "falls without bound"),
        ([1, 1], (1, 1), 1e-9, "after 100000 steps.* raise the learning rate towards 1,"),
    ],
)
def test_each_verdict_has_its_remedy(diagonal, start, rate, words):
    with pytest.raises(ConvergenceError, match=words):
        jaxgd.minimize(form, start, np.diag(diagonal) * 1.0, np.zeros(2), learning_rate=rate)


@pytest.mark.parametrize("length", [{}, {"steps": 10}])
def test_the_leaf_with_no_gradient_is_named(length):
    start = {"fine": 1.0, "root": np.zeros(2)}
    error = failure(lambda w: w["fine"] ** 2 + jnp.linalg.norm(w["root"]), start, **length)
    assert "step 0: the gradient of params['root'] is nan" in str(error)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_row_that_is_not_finite_is_named(fast, bad):
    error = failure(line, (0, 0), X, [1, bad, bad], fast=fast)
    assert f"step 0: y is {bad} at row 1" in str(error)


def test_a_cost_that_masks_nan_runs(fast):
    def masked(w, y):
        return jnp.mean(jnp.where(jnp.isnan(y), 0, w - jnp.nan_to_num(y)) ** 2)

    fit = jaxgd.minimize(masked, 0, [1, np.nan, 3], fast=fast)
    assert fit.params == pytest.approx(2, rel=1.1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *[({"learning_rate": rate}, "finite and positive") for rate in (0, -1, np.nan, np.inf)],
        ({"learning_rate": [0.1, 0.2]}, "jaxgd.sweep"),
        ({"learning_rate": "best"}, "a number, a schedule or"),
        ({"learning_rate": 0.1, "optimizer": optax.adam(0.1)}, "ready optimizer"),
        ({"learning_rate": "auto", "optimizer": optax.adam}, "other than optax.sgd"),
        ({"learning_rate": 0.1, "optimizer": lambda: optax.sgd(1)}, "no parameter named"),
        ({"optimizer": 3}, "optax transformation"),
        ({"optimizer": "Newton"}, "no solver named 'Newton'. The names are .* newton, "),
        ({"optimizer": "newton", "learning_rate": 0.1}, "leave out learning_rate"),
        ({"optimizer": "newton", "steps": 1, "batch_size": 1}, "neither minibatches"),
        ({"optimizer": lambda: 3}, "returned 3"),
        ({"steps": -1}, "steps must be from 0"),
        ({"steps": 1e3}, "must be an integer"),
        ({"steps": 1, "epochs": 1}, "pass one of them"),
        ({"steps": 1, "tol": 0.1}, "max_steps in place of steps"),
        ({"tol": 0}, "between 0 and 1"),
        ({"seed": -1}, "seed must be an integer"),
        ({"batch_size": 2}, "Pass steps= or epochs="),
        ({"batch_size": 4, "steps": 1}, "the data have 3 rows"),
        ({"replace": True}, "batch_size too"),
        ({"patience": 5, "steps": 9}, "needs score="),
        ({"l1": -1}, "zero or more"),
        ({"l1": 1, "optimizer": optax.adam}, "only with plain descent"),
        ({"has_aux": True}, "must return a pair"),
        ({"history": 5}, "the steps to keep"),
        ({"record": {"cost": sum}}, "another name"),
        ({"score": jnp.stack}, "score must return a scalar"),
        ({"project": sum}, "shaped like"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxgd.minimize(line, (0, 0), X, Y, **options)


@pytest.mark.parametrize(
    ("cost", "start", "words"),
    [
        (lambda w: w * X, 0, r"scalar, but returned shape \(3,\)"),
        (lambda w: (w, w), 0, "has_aux=True"),
        (lambda w: None, 0, "returned a NoneType"),
        (lambda w: (w > 0).sum(), 0, "real float"),
        (lambda w: w**2, 1j, "real float"),
        (sum, {"w": 0, "name": "a"}, r"start\['name'\] is 'a'"),
        (sum, (0, jnp.tanh), r"start\[1\] is .* eqx.partition"),
        (sum, {}, "holds no numbers"),
        (3, 0, "must be a function"),
    ],
)
def test_bad_costs_and_starts(cost, start, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxgd.minimize(cost, start)


def test_batches_need_arrays_of_one_length():
    with pytest.raises(ValueError, match="x has 3 rows, y has 2 rows"):
        jaxgd.minimize(line, (0, 0), X, Y[:2], batch_size=2, steps=1)


@pytest.mark.parametrize(
    ("cost", "start", "y", "words"),
    [
        (functools.partial(costs.least_squares, lam=-1), Linear.zeros(1), Y, "zero or more"),
        (functools.partial(costs.least_squares, lam=X), Linear.zeros(1), Y, "one number"),
        (costs.least_squares, np.zeros(1), Y, "Linear.zeros"),
        (costs.least_squares, Linear.zeros(2), Y, "one column for each coefficient"),
        (costs.least_squares, Linear.zeros(1), Y[:, None], r"\(3,\) and y has shape \(3, 1\)"),
        (costs.logistic, Linear.zeros(1), [-1, 1, 1], "labels must be 0 or 1"),
        (
            costs.linear_model(lambda p, y: jnp.mean(p - y)),
            Linear.zeros(1),
            Y,
            "each of the 3 rows",
        ),
    ],
)
def test_bad_input_to_the_linear_costs(cost, start, y, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxgd.minimize(cost, start, X[:, None], y, steps=1)


def test_a_bad_label_is_named_although_a_late_batch_draws_it():
    features, labels = np.ones((50, 1)), np.r_[np.ones(49), 2]
    with pytest.raises(ValueError, match="labels must be 0 or 1"):
        jaxgd.minimize(costs.logistic, Linear.zeros(1), features, labels, batch_size=1, epochs=1)
