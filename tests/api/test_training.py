"""Minibatches, metrics, early stopping, continuing and constraints."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import nnls
from sklearn.linear_model import Lasso

import jaxgd
from jaxgd import Linear, Status, costs
from tests.examples import assert_close, assert_equal, network_cost, network_start, regression

X, y = regression()


def uses(counts, rows):
    """At rate 1, each step adds one to the count of each row in its batch."""
    return -counts[rows].sum()


def counted(**options):
    options = {"batch_size": 4, "learning_rate": 1, **options}
    return np.asarray(jaxgd.minimize(uses, np.zeros(10), np.arange(10), **options).params)


def test_batches_are_full_and_cut_from_one_epoch_after_another():
    assert list(counted(steps=5)) == [2] * 10
    assert list(counted(epochs=2)) == [2] * 10
    for steps in (1, 3, 131, 1234):
        counts = counted(steps=steps)
        assert counts.sum() == 4 * steps
        assert np.ptp(counts) <= 1


def test_each_seed_and_epoch_is_shuffled_anew():
    assert len({tuple(counted(steps=1, seed=seed)) for seed in range(5)}) > 3
    assert len({tuple(counted(steps=5 * epoch + 1) - 2 * epoch) for epoch in range(5)}) > 3


def test_sampling_with_replacement_has_the_textbook_noise_floor():
    # For w -= α (w - mean of a batch), the variance settles at α σ² / ((2 - α) B).
    runs = jaxgd.sweep(
        lambda w, y: jnp.mean((w - y) ** 2) / 2,
        0,
        y,
        learning_rate=0.2,
        over={"seed": range(2000)},
        batch_size=4,
        replace=True,
        steps=60,
    )
    assert runs.params.var() == pytest.approx(0.2 * y.var() / (1.8 * 4), rel=0.1)


def test_a_penalty_keeps_its_weight_on_minibatches(dtype):
    cost = functools.partial(costs.least_squares, lam=20.0)
    decay = optax.cosine_decay_schedule(0.05, 4000)
    fit = jaxgd.minimize(cost, Linear.zeros(3), X, y, batch_size=5, steps=4000, learning_rate=decay)
    assert_close(fit.params, jaxgd.linalg.ridge(X, y, 20.0), 2e-3)
    w = np.asarray(fit.params.coef)
    assert fit.cost == pytest.approx((np.sum((X @ w - y) ** 2) + 20 * w @ w) / 80, rel=1e-5)


def test_the_key_is_fresh_at_each_step():
    def noise(w, key):
        return w * jax.random.normal(key)

    runs = jaxgd.sweep(noise, 0, learning_rate=1, steps=100, over={"seed": range(500)})
    assert runs.params.std() == pytest.approx(10, rel=0.1)  # one key for all would give 100


def train(start=network_start, **options):
    options = {"optimizer": optax.adam, "batch_size": 16, **options}
    return jaxgd.minimize(network_cost, start, X, y, **options)


def test_a_hundred_steps_and_a_hundred_more_are_two_hundred():
    first = train(steps=100, seed=3, learning_rate=0.02)
    whole, both = train(steps=200, seed=3, learning_rate=0.02), train(first, steps=100)
    assert_equal(both, whole)
    with pytest.raises(ValueError, match="state of another optimizer"):
        train(first, steps=1, optimizer=optax.sgd)


def test_chunking_does_not_change_a_run(tune):
    whole = train(steps=700)
    tune(chunk_steps=(7, 7))
    assert_equal(train(steps=700), whole)


def test_metrics_and_records_are_kept_at_the_chosen_steps():
    def cost(w):
        return w**2 / 2, {"twice": 2 * w}

    options = {
        "learning_rate": 0.01,
        "has_aux": True,
        "record": {"pair": lambda w: w * jnp.ones(2)},
    }
    fit = jaxgd.minimize(cost, 1, steps=700, history=[0, 5, 601, 700, 999], **options)
    w = 0.99 ** np.array([0, 5, 601, 700])
    assert list(fit.history.step) == [0, 5, 601, 700]
    np.testing.assert_allclose(fit.history.cost, w**2 / 2, rtol=1e-4)
    np.testing.assert_allclose(fit.history["twice"], 2 * w, rtol=1e-4)
    np.testing.assert_allclose(fit.history["pair"], np.c_[w, w], rtol=1e-4)
    assert list(fit.history.table().columns) == ["step", "cost", "twice"]


def test_a_long_history_thins_itself():
    fit = jaxgd.minimize(lambda w: w**2 / 2, 1, learning_rate=1e-6, steps=1_000_001)
    assert len(fit.history.step) < 700
    assert fit.history.step[-1] == fit.steps == 1_000_001


def test_early_stopping_returns_the_best_parameters_seen():
    # w = 1 - 0.99ⁿ passes 0.62 at step 96.
    options = {"steps": 5000, "score": lambda w: abs(w - 0.62), "patience": 100}
    fit = jaxgd.minimize(lambda w: (w - 1) ** 2 / 2, 0, **options)
    assert (fit.status, fit.best_step) == (Status.COMPLETED, 96)
    assert 196 <= fit.steps < 220
    assert fit.params == pytest.approx(1 - 0.99**96, rel=1e-5)
    assert fit.cost == pytest.approx(0.99**192 / 2, rel=1e-4)
    assert fit.score == pytest.approx(abs(fit.params - 0.62))


def test_the_lasso_matches_scikit_learn(fast, dtype):
    X, y = regression(columns=12)
    start = Linear.zeros(12, intercept=True)
    fit = jaxgd.minimize(costs.least_squares, start, X, y, l1=0.5, fast=fast)
    peer = Lasso(alpha=0.5, tol=1e-14).fit(X, y)
    assert_close(fit.params, (peer.coef_, peer.intercept_), 1.1e-4)
    assert list(fit.params.coef == 0) == list(peer.coef_ == 0)
    assert 0 < np.sum(peer.coef_ == 0) < 12
    expected = np.mean((peer.predict(X) - y) ** 2) / 2 + 0.5 * np.abs(peer.coef_).sum()
    assert fit.cost == pytest.approx(expected, rel=1e-5)


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2) / 2


def test_a_non_negative_fit_matches_scipy():
    X, y = regression(columns=12)
    project, expected = optax.projections.projection_non_negative, nnls(X, y)[0]
    fit = jaxgd.minimize(squares, -np.ones(12), X, y, project=project, optimizer=optax.adam)
    assert_close(fit.params, expected, 1.1e-4)
    assert list(fit.params == 0) == list(expected == 0)


@pytest.mark.parametrize(
    ("project", "expected"),
    [
        (lambda w: optax.projections.projection_box(w, -1, 1), [1, -0.5, -1]),
        (optax.projections.projection_l2_ball, np.array([3, -0.5, -4]) / 25.25**0.5),
    ],
    ids=["box", "ball"],
)
def test_a_minimum_on_the_boundary_converges(project, expected):
    problem = squares, np.zeros(3), np.eye(3), [3, -0.5, -4]
    options = {"project": project, "optimizer": "sgd"}
    assert_close(jaxgd.minimize(*problem, **options).params, expected, 1.1e-4)
    assert jaxgd.minimize(*problem, **options, max_steps=40, check=False).steps == 40


def test_an_equinox_model_trains():
    params, rest = eqx.partition(
        eqx.nn.MLP(3, "scalar", 16, 1, key=jax.random.key(0)), eqx.is_array
    )

    def cost(params, X, y):
        return jnp.mean((jax.vmap(eqx.combine(params, rest))(X) - y) ** 2)

    fit = jaxgd.minimize(cost, params, X, y, optimizer=optax.adam, steps=300)
    assert fit.cost < np.mean((jaxgd.linalg.ridge(X, y, 0, intercept=True).predict(X) - y) ** 2)
    with jax.default_matmul_precision("highest"):  # on a GPU, JAX's default is TF32
        assert fit.cost == pytest.approx(float(cost(fit.params, X, y)), rel=1e-4)


@pytest.mark.parametrize(
    "optimizer", [optax.adafactor(0.1), optax.polyak_sgd(), optax.noisy_sgd(0.1, key=0)]
)
def test_any_optax_optimizer_takes_its_own_steps(optimizer):
    w = jnp.ones(3)
    fit, state = jaxgd.minimize(squares, w, X, y, optimizer=optimizer, steps=3), optimizer.init(w)
    for _ in range(3):
        value, gradient = jax.value_and_grad(squares)(w, X, y)
        updates, state = optax.with_extra_args_support(optimizer).update(
            gradient, state, w, value=value
        )
        w += updates
    assert_close(fit.params, w, 1e-5)


def test_the_history_of_a_run_to_convergence_is_right_at_every_kept_step():
    history = jaxgd.minimize(lambda w: w**2 / 2, 1, learning_rate=0.01).history
    assert list(history.step[:131]) == [*range(129), 144, 160]
    np.testing.assert_allclose(history.cost, 0.99 ** (2 * history.step) / 2, rtol=1e-3)
