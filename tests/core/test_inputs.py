"""What counts as data, and what is refused on the way in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import jaxgd
from jaxgd.core.checks.inputs import as_data, stage_cost
from jaxgd.core.precision import accurate_products
from tests.examples import X, Y, assert_close, line


def converted(value):
    return as_data(lambda params, table: 0, (value,))[0]


@pytest.mark.parametrize("kind", [list, np.array, jnp.array, pd.Series, pl.Series])
def test_any_kind_of_column_gives_the_same_run(kind):
    fit = jaxgd.minimize(
        line, (0, 0), kind(X.tolist()), kind(Y.tolist()), learning_rate=0.1, steps=1
    )
    assert_close(fit.params, (1 / 6, 11 / 30), 1e-6)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_become_matrices_and_text_columns_are_named(frame):
    assert converted(frame({"a": [1, 2], "b": [0.5, 1.5]})).tolist() == [[1, 0.5], [2, 1.5]]
    with pytest.raises(ValueError, match="'city' of table"):
        converted(frame({"a": [1, 2], "city": ["Oslo", "Rome"]}))


def test_a_list_of_arrays_stays_a_pytree():
    assert [leaf.shape for leaf in converted([X, X[:2]])] == [(3,), (2,)]
    assert converted({"rows": [[1, 2], [3, 4]]})["rows"].shape == (2, 2)


@pytest.mark.parametrize(
    "values",
    [
        1_700_000_000_000 + np.arange(3),
        1_700_000_000 + np.arange(3),
        1.7e9 + np.arange(3),
        [1.7e9, 1.7e9 + 1],
        np.c_[np.arange(999), 1.7e9 + (np.arange(999) == 500)],
        np.array([1e300, 1]),
        np.array([1e-60, 2e-60]),
    ],
)
def test_data_that_32_bits_would_ruin_are_refused(values):
    with pytest.raises(
        ValueError, match=r"table.* Subtract an offset or rescale, or turn on float64"
    ):
        converted(values)


def test_bound_data_are_checked_too():
    with pytest.raises(ValueError, match="x runs from"):
        jaxgd.minimize(functools.partial(line, x=1.7e9 + X, y=Y), (0, 0))


TIMES = 1.7e9 + X


class Experiment:
    def __init__(self):
        self.columns = {"time": 1_700_000_000_000 + np.arange(3)}

    def cost(self, theta):
        return line(theta, self.columns["time"], Y)


def closing_over(times):
    return lambda theta: line(theta, times, Y)


@pytest.mark.parametrize("call", [jaxgd.minimize, jaxgd.analytic.quadratic])
@pytest.mark.parametrize(
    ("cost", "name"),
    [
        (lambda theta: line(theta, TIMES, Y), "TIMES"),
        (lambda theta: sum(line(theta, TIMES, Y) for _ in range(2)), "TIMES"),
        (closing_over(1.7e9 + X), "times"),
        (Experiment().cost, r"self.columns\['time'\]"),
    ],
)
def test_data_that_the_cost_closes_over_are_checked_too(call, cost, name):
    with pytest.raises(ValueError, match=f"^{name} .* Subtract an offset"):
        call(cost, (0, 0))


def test_a_closure_may_remove_the_offset_itself():
    fit = jaxgd.minimize(lambda theta: line(theta, TIMES - 1.7e9, Y), (0, 0))
    np.testing.assert_allclose(fit.params, (2 / 3, 1 / 2), rtol=2e-4)


def test_float64_keeps_such_data(float64):
    assert (converted(1.7e9 + X) - 1.7e9).tolist() == X.tolist()


@pytest.mark.parametrize(
    "values",
    [
        [0.1 + 0.2, 0.3],
        [1.7e9] * 3,
        np.linspace(1e9, 2e9),
        [np.nan, np.inf, 1],
        [1e-60, 1],
        [np.nan],
    ],
)
def test_ordinary_data_pass(values):
    np.testing.assert_array_equal(converted(values), np.float32(values))


COLUMN, MATRIX = np.ones((3, 1), "f"), np.ones((3, 2), "f")


def staged(cost):
    return stage_cost(lambda w: (jnp.sum(cost(w)), {}), np.ones(2, "f"))


@pytest.mark.parametrize(
    "cost",
    [
        lambda w: MATRIX @ w - COLUMN,
        lambda w: MATRIX @ w[:, None] + 1 - Y,
        lambda w: COLUMN * jnp.log(MATRIX @ w),
        lambda w: jax.jit(jnp.subtract)(jnp.tanh(MATRIX @ w[:, None]), Y),
        lambda w: jax.vmap(lambda row: row @ w[:, None])(MATRIX) - Y,
        lambda w: optax.sigmoid_binary_cross_entropy(MATRIX @ w, COLUMN),
    ],
)
def test_an_accidental_broadcast_names_both_shapes(cost):
    with pytest.raises(ValueError, match=r"\(3,\) and \(3, 1\)"):
        staged(cost)


@pytest.mark.parametrize(
    "cost",
    [
        lambda w: (MATRIX @ w)[:, None] - MATRIX @ w,
        lambda w: 2 * (MATRIX @ w)[:, None] - Y[None, :],
        lambda w: MATRIX @ w - jnp.asarray(Y)[:, None],
        lambda w: jnp.sum(MATRIX * w, 1, keepdims=True) + MATRIX @ w,
        lambda w: MATRIX @ w[:, None] - (MATRIX @ w[:, None]).T,
        lambda w: COLUMN[:2] * w,
    ],
)
def test_a_pairwise_cost_runs(cost):
    assert staged(cost)(np.ones(2, "f"))[0] == pytest.approx(np.sum(cost(jnp.ones(2))))


def test_products_on_a_gpu_are_true_float32_unless_the_user_says_otherwise(monkeypatch):
    def precision():
        with accurate_products():
            return jax.make_jaxpr(jnp.dot)(X, X).eqns[-1].params["precision"]

    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert precision() == (jax.lax.Precision.HIGHEST,) * 2
    with jax.default_matmul_precision("tensorfloat32"):
        assert precision() == (jax.lax.Precision.HIGH,) * 2


def test_a_large_step_has_float32_accuracy():
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(2, 512, 128)).astype("f").astype(float)
    fit = jaxgd.minimize(
        lambda W, A, B: jnp.sum((A @ W - B) ** 2) / 2,
        np.eye(128),
        A,
        B,
        learning_rate=1e-3,
        steps=1,
    )
    assert_close(fit.params, np.eye(128) - 1e-3 * A.T @ (A - B), 2e-6)


def test_no_global_setting_changes():
    before = dict(jax.config.values)
    jaxgd.minimize(line, (0, 0), X, Y, steps=1)
    assert jax.config.values == before
