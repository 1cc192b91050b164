"""No number changes its meaning on the way in: by narrowing, by wrapping or by column order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Linear
from jaxgd.costs import least_squares
from jaxgd.linalg import ridge, ridge_cv
from tests.examples import assert_close, regression

TIMES = 1.7e9 + np.arange(100.0)


def parabola(w, x, y):
    return jnp.mean((w * (x**2 / 1e10) - y) ** 2)


def test_integers_that_would_wrap_are_refused():
    x = np.arange(0, 100_000, 100)
    y = 3 * (x / 1e5) ** 2
    for run in (jaxgd.minimize, functools.partial(jaxgd.sweep, learning_rate=[0.1, 1])):
        with pytest.raises(ValueError, match=r"wraps around in int32.*astype\(float\)"):
            run(parabola, 0.0, x, y)
    with pytest.raises(ValueError, match="wraps around"):
        jaxgd.minimize(lambda w: parabola(w, jnp.asarray(x), y), 0.0)
    assert jaxgd.minimize(parabola, 0.0, x.astype(float), y).params == pytest.approx(3, rel=2e-4)


def test_integer_labels_and_indices_work():
    def cost(means, group, y):
        return jnp.mean((means[2 * group - group] - y) ** 2)

    fit = jaxgd.minimize(cost, np.zeros(2), [0, 1, 1, 0], [1, 5, 7, 3])
    assert_close(fit.params, [2, 6], 2e-4)


def test_an_axis_keeps_the_digits_that_tell_its_values_apart():
    runs = jaxgd.sweep(lambda w, t0: (w - (t0 - 1.7e9)) ** 2, 0.0, over={"t0": TIMES[[10, 20]]})
    assert_allclose(runs.params, [10, 20], rtol=2e-4)


FRAME, TABLE = pd.DataFrame({"t": TIMES}), np.c_[TIMES, TIMES - 1.7e9]


@pytest.mark.parametrize(
    "cost",
    [
        lambda w: jnp.mean((w - FRAME["t"].to_numpy()) ** 2),
        lambda w: jnp.mean((w - TABLE[:, 0]) ** 2),
        lambda w: jnp.mean((w - TIMES[:50]) ** 2),
    ],
    ids=["frame", "column", "slice"],
)
def test_timestamps_that_the_cost_closes_over_are_refused(cost):
    with pytest.raises(ValueError, match="float32"):
        jaxgd.minimize(cost, 0.0)


def test_timestamps_that_are_centred_first_are_accepted():
    for cost in (
        lambda w: jnp.mean((w - TABLE[:, 1]) ** 2),
        lambda w: jnp.mean((w - (FRAME["t"].to_numpy() - 1.7e9)) ** 2),
    ):
        assert jaxgd.minimize(cost, 0.0).params == pytest.approx(49.5, rel=2e-4)


def test_a_jax_grid_does_not_narrow_a_model():
    t, y = TIMES[:, None], 0.3 * np.arange(100) + np.cos(np.arange(100))
    grid = jnp.logspace(-3, 3, 7)
    ours, theirs = (ridge_cv(t, y, lams, intercept=True) for lams in (grid, np.asarray(grid)))
    assert_array_equal(ours.model.predict(t), theirs.model.predict(t))
    assert_allclose(ours.model.predict(t), y, atol=1.1)


@pytest.fixture
def frame():
    X, y = regression(columns=2)
    return pd.DataFrame(X, columns=["a", "b"]), y


def test_columns_in_another_order_are_refused(frame):
    X, y = frame
    fitted = jaxgd.minimize(least_squares, Linear.zeros(2), X, y)
    for start in (ridge(X, y, 0), fitted, fitted.params):
        with pytest.raises(ValueError, match="columns"):
            jaxgd.minimize(least_squares, start, X[["b", "a"]], y)
    score = functools.partial(least_squares, X=X[["b", "a"]], y=y)
    runs = jaxgd.sweep(least_squares, Linear.zeros(2), X, y, learning_rate=[0.1], score=score)
    assert_allclose(runs.score, runs.cost, atol=1e-6)


def test_a_row_is_matched_by_its_labels(frame):
    X, y = frame
    model = ridge(X, y, 0)
    assert model.predict(X.iloc[0]) == pytest.approx(X.to_numpy()[0] @ model.coef)
    assert model.predict(X.iloc[0][["b", "a"]]) == model.predict(X.iloc[0])


def test_a_frame_backed_by_arrow_runs(frame, tmp_path):
    X, y = frame
    X.assign(n=np.arange(40) % 3, y=y).to_csv(tmp_path / "table.csv", index=False)
    fits = []
    for options in ({}, {"dtype_backend": "pyarrow"}):
        table = pd.read_csv(tmp_path / "table.csv", **options)
        X, y = table.drop(columns="y"), table["y"]
        fits.append((jaxgd.minimize(least_squares, Linear.zeros(3), X, y).params, ridge(X, y, 1)))
    assert_close(*fits, 1e-6)


def test_a_change_of_random_number_generator_is_seen():
    def cost(w):
        return jnp.sum((w - jax.random.normal(jax.random.key(0), (5,))) ** 2)

    answers = []
    for partitionable in (True, False, True):
        with jax.threefry_partitionable(partitionable):
            answers.append(jaxgd.minimize(cost, np.zeros(5), learning_rate=0.5, steps=1).params)
            assert_allclose(answers[-1], jax.random.normal(jax.random.key(0), (5,)), rtol=1e-6)
    assert not np.allclose(*answers[:2])


def test_the_statistics_of_a_flax_model_are_not_trained():
    from flax import nnx

    X, y = regression()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

    def cost(model, X, y):
        return jnp.mean((model(X)[:, 0] - y) ** 2)

    for start in (model, nnx.state(model)):
        with pytest.raises(ValueError, match=r"mean.* is the model's state.*nnx\.split"):
            jaxgd.minimize(cost, start, X, y)
    model.eval()
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    options = {"optimizer": optax.lbfgs(), "steps": 30}
    fit = jaxgd.minimize(
        lambda p, *data: cost(nnx.merge(graph, p, rest), *data), params, X, y, **options
    )
    assert fit.cost == pytest.approx(np.linalg.lstsq(np.c_[X, np.ones(40)], y)[1][0] / 40, 1e-4)


def test_the_state_of_other_models_is_not_trained():
    import equinox as eqx

    norm = eqx.nn.BatchNorm(3, "rows", mode="batch")
    for start in (eqx.filter(norm, eqx.is_array), {"params": 0.0, "batch_stats": {"mean": 0.0}}):
        with pytest.raises(ValueError, match="is the model's state"):
            jaxgd.minimize(optax.tree.norm, start)
