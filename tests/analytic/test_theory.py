"""Exact trajectories and rates, against optax's own steps and exact arithmetic."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxgd.analytic import quadratic

pytestmark = pytest.mark.usefixtures("float64")
STEPS = 200
START = np.array([1.0, -2.0, 0.5, 3.0])


def cost(w, A, b):
    return jnp.sum((A @ w - b) ** 2) / 2


def with_spectrum(eigenvalues, seed=0):
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.normal(size=(4, 4)))[0]
    return np.sqrt(eigenvalues)[:, None] * rotation, random.normal(size=4)


def solved(eigenvalues):
    data = with_spectrum(eigenvalues)
    return quadratic(cost, START, *data), data


@jax.jit(static_argnames="nesterov")
def optax_path(data, learning_rate, momentum=0.0, nesterov=False):
    sgd = optax.sgd(learning_rate, momentum, nesterov)

    def step(carry, _):
        w, state = carry
        updates, state = sgd.update(jax.grad(cost)(w, *data), state)
        return (w + updates, state), w

    return jax.lax.scan(step, (START, sgd.init(START)), length=STEPS + 1)[1]


def assert_same_path(exact, data, **method):
    expected = np.asarray(optax_path(data, **method))
    path = exact.descent(START, steps=np.arange(STEPS + 1), **method)
    size = np.maximum.accumulate(abs(expected).max(1))[:, None]
    np.testing.assert_array_less(abs(path - expected) / size, 1e-8)


spectra = st.lists(st.just(0.0) | st.floats(1e-3, 1), min_size=3, max_size=3).map(lambda v: [*v, 1])
momenta = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)


@settings(max_examples=100)
@given(spectra, st.floats(1e-4, 1.3), momenta, st.booleans(), st.integers(0, 99))
@example([0, 0, 1, 1], 0.5, 0.0, False, 0)  # one step lands on the minimum
@example([0, 0, 1, 1], 1.0, 0.5, False, 0)  # on the limit
def test_descent_matches_optax(eigenvalues, share_of_limit, momentum, nesterov, seed):
    data = with_spectrum(eigenvalues, seed)
    exact = quadratic(cost, START, *data)
    rate = share_of_limit * exact.stability_limit(momentum, nesterov)
    assert_same_path(exact, data, learning_rate=rate, momentum=momentum, nesterov=nesterov)


@given(st.floats(0.01, 0.99), st.sampled_from([0, 1e-15, -1e-15, 1e-12, -1e-9]))
def test_descent_matches_optax_at_critical_damping(momentum, miss):
    exact, data = solved([0.1, 0.5, 1, 1])
    critical = [
        ((1 - momentum**0.5) ** 2, False),
        ((1 + momentum**0.5) ** 2, False),
        (((1 - momentum) / (1 + momentum)) ** 2, True),
        (1.0, True),
    ]
    for rate, nesterov in critical:
        method = {"learning_rate": rate * (1 + miss), "momentum": momentum, "nesterov": nesterov}
        assert_same_path(exact, data, **method)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_trillion_steps_match_sixty_digit_arithmetic(momentum):
    exact, rate, steps = quadratic(lambda w: w**2 / 2, 1.0), 1e-12, 10**12
    with decimal.localcontext(prec=60):
        a, b = decimal.Decimal(rate), decimal.Decimal(momentum)
        power = np.linalg.matrix_power(np.array([[1 + b - a, -b], [1, 0]], object), steps)
    there = exact.descent(1.0, learning_rate=rate, steps=steps, momentum=momentum)
    assert there == pytest.approx(float(power[0].sum()), rel=1e-12)


def test_lanes_come_before_steps_in_any_pytree():
    start = {"b": 1.0, "w": np.ones((2, 3))}
    exact = quadratic(lambda p: p["b"] ** 2 / 2 + jnp.sum(p["w"] ** 2), start)
    rates, steps = np.array([0.1, 0.2]), np.array([0, 1, 5, 7])
    path = exact.descent(start, learning_rate=rates, steps=steps)
    np.testing.assert_allclose(path["b"], (1 - rates[:, None]) ** steps)
    np.testing.assert_allclose(path["w"][..., 1, 2], (1 - 2 * rates[:, None]) ** steps)
    grid = exact.descent(start, learning_rate=rates[:, None], momentum=[0, 0.5, 0.9], steps=3)
    assert exact.gap(grid).shape == (2, 3)


@settings(max_examples=60)
@given(spectra, st.floats(0.01, 1.1), st.floats(0, 0.95), st.booleans(), st.sampled_from([1, 9]))
def test_predicted_steps_match_optax(eigenvalues, share_of_limit, momentum, nesterov, hold):
    exact, data = solved(eigenvalues)
    rate = share_of_limit * exact.stability_limit(momentum, nesterov)
    method = {"learning_rate": rate, "momentum": momentum, "nesterov": nesterov}
    distance = np.linalg.norm(optax_path(data, **method) - exact.minimizer, axis=1)
    held = [(distance[t : t + hold] <= 0.03 * distance[0]).all() for t in range(STEPS - hold)]
    predicted = exact.steps_to(START, 0.03, hold=hold, **method)
    assert predicted == np.argmax(held) if any(held) else predicted >= len(held)


def test_predicted_steps_for_nesterov_next_to_its_limit():
    exact = quadratic(lambda w: w**2 / 2, 1.0)
    rates = exact.stability_limit(0.9, True) * np.linspace(0.99, 0.999, 20)
    method = {"learning_rate": rates, "momentum": 0.9, "nesterov": True}
    within = abs(exact.descent(1.0, steps=np.arange(4000), **method)) <= 0.01
    np.testing.assert_array_equal(exact.steps_to(1.0, 0.01, **method), within.argmax(1))


def test_predicted_steps_are_quick_however_many():
    exact = quadratic(lambda w: w**2 / 2, 1.0)
    steps = exact.steps_to(1.0, 1e-4, learning_rate=[1e-12, 2 - 2.0**-30, 1, 2, 3])
    slow = np.ceil(np.log(1e-4) / np.log1p([-1e-12, -(2.0**-30)]))
    np.testing.assert_array_equal(steps, [*slow, 1, np.inf, np.inf])
    assert exact.steps_to(1.0, 1e-4, learning_rate=0.1, momentum=1) == np.inf
    assert exact.steps_to(0.0, 1e-4) == 0


@given(st.floats(1e-3, 5), st.floats(0, 1), st.booleans())
def test_contraction_is_the_spectral_radius_of_the_step(rate, momentum, nesterov):
    exact, _ = solved([0, 0.01, 0.3, 1])

    def radius(h):  # of one step on the error and the momentum buffer
        buffer = np.array([h, momentum])
        update = [h, 0] + momentum * buffer if nesterov else buffer
        return abs(np.linalg.eigvals([[1, 0] - rate * update, buffer])).max()

    expected = max(map(radius, [0.01, 0.3, 1]))
    assert exact.contraction(rate, momentum, nesterov) == pytest.approx(expected, rel=1e-6)
    limit = exact.stability_limit(0.99 * momentum, nesterov)
    below, above = exact.contraction(limit * np.array([0.999, 1.001]), 0.99 * momentum, nesterov)
    assert below < 1 < above


@pytest.mark.parametrize(
    ("method", "textbook"),
    [("descent", 99 / 101), ("heavy_ball", 9 / 11), ("nesterov", 1 - 2 / 301**0.5)],
)
def test_best_settings_give_the_textbook_factor_and_none_do_better(method, textbook):
    exact, _ = solved([0, 0.01, 0.3, 1])
    assert exact.contraction(**exact.best_settings(method)) == pytest.approx(textbook, rel=1e-6)
    momentum = 0 if method == "descent" else np.linspace(0, 1, 200)
    others = exact.contraction(np.geomspace(0.1, 4, 200)[:, None], momentum, method == "nesterov")
    assert textbook <= others.min() < 1.02 * textbook


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0}, "learning_rate must be finite and positive, not 0"),
        ({"learning_rate": [0.1, np.nan]}, "learning_rate must be finite and positive, not nan"),
        ({"momentum": 1.5}, "momentum must be from 0 to 1"),
        ({"steps": -1}, "steps must be whole numbers"),
        ({"steps": 2.5}, "steps must be whole numbers"),
        ({"learning_rate": [1, 2], "momentum": [0, 0.1, 0.2]}, "do not broadcast"),
        ({"start": np.zeros(3)}, "shaped like its start"),
        ({"start": START * np.nan}, "start holds NaN"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        solved([1, 1, 1, 1])[0].descent(**{"start": START, "steps": 1} | options)
