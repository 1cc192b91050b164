"""Inputs that trip optimizers, alone and in a sweep's lane, in float32 and float64."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxgd
from jaxgd import Linear, Status
from tests.examples import LOWEST, MINIMUM, X, Y, assert_close, form, line, tolerance


@pytest.fixture
def run_line(run, fast):
    """The line, with its cost scaled and shifted."""

    def scaled(start=(0, 0), y=Y, scale=1.0, shift=0.0, **options):
        fit = run(lambda *a: scale * line(*a) + shift, start, X, y, fast=fast, **options)
        assert fit.path.startswith("quadratic") == fast
        return fit

    return scaled


@pytest.fixture
def run_form(run, fast):
    def quadratic(A, start, b=(0, 0), **options):
        return run(form, start, np.array(A, float), np.array(b, float), fast=fast, **options)

    return quadratic


def assert_converged(fit, params, dtype):
    assert fit.status is Status.CONVERGED
    assert_close(fit.params, params, tolerance(dtype))


def test_the_line_converges_from_integers(run_line, dtype):
    fit = run_line()
    assert_converged(fit, MINIMUM, dtype)
    assert fit.cost == pytest.approx(LOWEST, rel=1e-5)
    assert fit.params[0].dtype == dtype


def test_a_start_at_the_minimum_converges_at_once(run_line):
    fit = run_line(MINIMUM)
    assert (fit.status, fit.steps) == (Status.CONVERGED, 0)


def test_a_run_that_hardly_moves_has_not_converged(run_line):
    assert run_line(learning_rate=1e-9).status is Status.MAX_STEPS


def test_an_update_that_is_held_back_does_not_end_the_run(run_line, dtype):
    held = optax.MultiSteps(optax.sgd(0.3), 50).gradient_transformation()
    assert_converged(run_line(optimizer=held), MINIMUM, dtype)


@pytest.mark.parametrize("length", [{}, {"steps": 100}, {"steps": 2000}])
def test_a_blow_up_is_seen_while_it_is_finite(run_line, length):
    fit = run_line(learning_rate=0.361, **length)
    assert fit.status is Status.DIVERGED
    assert np.isfinite(fit.cost)


@pytest.mark.parametrize("rate", [0.5, 1e3, 1e15, 1e30])
def test_an_overflow_after_growth_is_divergence(run_line, rate):
    assert run_line(learning_rate=rate).status is Status.DIVERGED


@pytest.mark.parametrize("scale", [1e-12, 1e12, 1e20])
def test_the_scale_of_the_cost_changes_nothing(run_line, dtype, scale):
    fit = run_line(scale=scale, learning_rate=0.01 / scale)
    assert_converged(fit, MINIMUM, dtype)
    assert fit.steps == run_line().steps
    assert run_line(scale=scale, learning_rate=0.361 / scale).status is Status.DIVERGED


def test_large_targets_converge(run_line, dtype):
    assert_converged(run_line(y=1e6 * Y), 1e6 * np.array(MINIMUM), dtype)


def test_a_constant_in_the_cost_does_not_loosen_the_verdict(run_line, dtype):
    assert_converged(run_line(shift=1e6), MINIMUM, dtype)


def test_a_minimum_at_zero_with_a_residual_converges(run_line):
    fit = run_line((1, 1), y=np.array([1.0, -2, 1]) / 3, learning_rate=0.3)
    assert fit.status is Status.CONVERGED
    assert np.abs(fit.params).max() < 1e-5


def test_a_tolerance_finer_than_the_dtype_converges(run_line, dtype):
    fit = run_line(learning_rate=0.3, tol=1e-30)
    assert fit.status is Status.CONVERGED
    assert_close(fit.params, MINIMUM, 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(0.01, 0.99), optax.adam(0.01)], ids=["ball", "adam"]
)
def test_overshooting_is_not_divergence(run_line, dtype, optimizer):
    assert_converged(run_line(optimizer=optimizer), MINIMUM, dtype)


def test_flipping_for_ever_stalls(run_form):
    assert run_form(np.eye(2), (1, 0), learning_rate=2).status is Status.STALLED


def test_a_small_gradient_far_from_the_minimum_is_not_convergence(run_form):
    fit = run_form(np.diag([1, 1e-6]), (1, 1), learning_rate=1, max_steps=1000)
    assert (fit.status, fit.steps) == (Status.MAX_STEPS, 1000)


def test_a_minimum_of_exactly_zero_converges(run_form):
    fit = run_form(np.eye(2), (1, 1))
    assert fit.status is Status.CONVERGED
    assert np.abs(fit.params).max() < 2e-8


def test_a_flat_valley_converges(run, fast, dtype):
    assert_converged(run(lambda w: (w[0] + w[1] - 1) ** 2, (0, 0), fast=fast), (0.5, 0.5), dtype)


@pytest.mark.parametrize(
    ("A", "start", "b"),
    [
        ([[2, 0], [0, -2]], (1, 0), (0, 0)),
        ([[0, 1], [1, 0]], (0, 0), (0, 0)),
        ([[0, 0], [0, 0]], (0, 0), (-1, 0)),
        ([[1, 0], [0, 0]], (1, 1), (1, 1e-9)),
        ([[0, 0], [0, 0]], (1, 1), (0, 0)),
    ],
    ids=["saddle", "saddle at the start", "slope", "faint slope", "constant"],
)
def test_what_has_no_minimum_never_converges(run_form, A, start, b):
    assert run_form(A, start, b).status in (Status.STALLED, Status.MAX_STEPS)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1, 1], [0, 0, 1, 1, 0]], ids=["wholly", "in part"])
@pytest.mark.parametrize("rate", [0.01, 5.0, 1e4])
def test_separable_classes_never_converge(run, labels, rate):
    features = np.array([[-2.0, 0], [-1, 0], [1, 0], [0, 1], [0, 1]])
    fit = run(jaxgd.costs.logistic, Linear.zeros(2), features, labels, learning_rate=rate)
    assert fit.status in (Status.STALLED, Status.MAX_STEPS)


def test_a_gradient_that_is_not_finite_is_found_at_step_0(run):
    def cost(w, root):
        return jnp.sqrt(abs(w["a"] + root)) + jnp.linalg.norm(w["b"] + 1 - root)

    for root in (0.0, 1.0):
        fit = run(cost, {"a": 0, "b": np.zeros(2)}, root)
        assert (fit.status, fit.steps) == (Status.NON_FINITE, 0)


def test_a_late_failure_is_placed_at_its_step(run):
    # The slope is 1 to the left, so w = 1 - n/1024 turns negative at step 1025.
    fit = run(lambda w: w + 0 * jnp.log(w + 1e-9), 1, learning_rate=2**-10, steps=5000)
    assert (fit.status, fit.steps) == (Status.NON_FINITE, 1025)


def test_complex_parameters(run, dtype):
    assert_converged(run(lambda z: abs(z - (1 + 2j)) ** 2, 0j), 1 + 2j, dtype)


def test_a_network_that_spikes_and_then_trains(run):
    # One wide layer of a linear network, above its stable rate: it is thrown into a flatter basin.
    def cost(w):
        return 0.5 * (w[0] @ w[1] / 100) ** 2

    u, v = np.random.default_rng(0).normal(size=(2, 10_000))
    v -= u * (u @ v - 30) / (u @ u)
    fit = run(cost, (u, v), learning_rate=1.5, steps=200)
    assert fit.history.cost.max() > 1000 * fit.history.cost[0]
    assert fit.status is Status.COMPLETED
    assert fit.cost < 1e-8


def random_hessian(seed, condition, scale):
    angle = np.random.default_rng(seed).uniform(0, np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return rotation @ np.diag([scale, scale / condition]) @ rotation.T


seeds = st.integers(0, 2**16)


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@given(seeds, powers(0, 4), powers(-10, 10), powers(-5, 5), st.floats(0.02, 0.98))
def test_converged_means_near_on_any_quadratic(fast, dtype, seed, condition, scale, size, share):
    A = random_hessian(seed, condition, scale).astype(dtype).astype(float)
    b = (A @ np.random.default_rng(seed).normal(size=2) * size).astype(dtype).astype(float)
    rate = share * 2 / scale
    fit = jaxgd.minimize(form, (0, 0), A, b, learning_rate=rate, fast=fast, check=False)
    assert fit.status in (Status.CONVERGED, Status.MAX_STEPS)
    assert fit.status is Status.CONVERGED or condition / share > 5000
    if fit.status is Status.CONVERGED:
        limit = tolerance(dtype) + 4 * np.finfo(dtype).eps * condition
        assert_close(fit.params, np.linalg.solve(A, b), limit)


@given(seeds, powers(0, 4), powers(-10, 10), powers(-4, 3))
def test_a_rate_above_the_limit_is_never_healthy(fast, dtype, seed, condition, scale, excess):
    A = random_hessian(seed, condition, scale)
    b, rate = A @ np.random.default_rng(seed).normal(size=2), (1 + excess) * 2 / scale
    fit = jaxgd.minimize(form, (0, 0), A, b, learning_rate=rate, fast=fast, check=False)
    assert fit.status is Status.DIVERGED


@given(seeds, powers(0, 1.5), powers(-4, 4))
def test_converged_means_near_on_any_logistic_problem(dtype, seed, stretch, scale):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(60, 2)) @ random_hessian(seed, stretch, scale)
    labels = rng.random(60) < 1 / (1 + np.exp(-features[:, 0] / scale))
    w = np.zeros(2)
    for _ in range(30):  # Newton's method
        p = 1 / (1 + np.exp(-features @ w))
        w -= np.linalg.solve(features.T * (p * (1 - p)) @ features, features.T @ (p - labels))
    fit = jaxgd.minimize(
        jaxgd.costs.logistic, Linear.zeros(2), features, labels, learning_rate="auto"
    )
    assert_close(fit.params.coef, w, tolerance(dtype))
