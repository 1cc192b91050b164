"""Lanes with data or starts of their own."""

import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold

import jaxgd
from benchmarks.curve_fits import COSTS, decay
from benchmarks.jobs.many_fits import decays
from jaxgd import Linear, Status, costs, each
from tests.examples import regression

X, y = regression()
TARGETS = np.stack([y, 100 - y, X[:, 0]])


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


@pytest.mark.parametrize("fast", [True, False])
def test_each_curve_gets_scipys_fit(fast):
    t, Y = decays(301, 40)
    Y[7, 3] = np.nan
    runs = jaxgd.sweep(COSTS[decay], np.array([1.0, 1, 0]), t, each(Y), fast=fast)
    assert np.flatnonzero(~runs.healthy).tolist() == [7]
    assert (runs.status[7], runs[8].settings) == (Status.NON_FINITE, {"each": 8})
    for i in range(0, 301, 20):
        peer, _ = curve_fit(
            lambda t, *p: decay(p, t, np), np.float64(t), np.float64(Y[i]), (1, 1, 0)
        )
        assert_allclose(runs.params[i], peer, 2e-4, 2e-5)


def test_one_name_moves_together_and_other_axes_are_crossed(fast):
    def cost(w, a, b, c, shift):
        return (w - a - b["value"] - c - shift) ** 2

    data = each([1, 2]), {"value": each(np.array([10, 20]))}, each([100, 200, 300], "far")
    runs = jaxgd.sweep(cost, 0.0, *data, over={"shift": [0.0, 0.5]}, fast=fast)
    assert (runs.shape, list(runs.settings)) == ((2, 2, 3), ["shift", "each", "far"])
    expected = np.add.outer(np.add.outer([0, 0.5], [11, 22]), [100, 200, 300])
    assert_allclose(runs.to_grid(runs.params), expected, 1e-6)


@pytest.mark.parametrize("given", [np.asarray, list, pd.DataFrame, jnp.asarray, np.ndarray.tolist])
def test_the_entries_may_come_in_any_container(given):
    runs = jaxgd.sweep(squares, np.zeros(3), X, each(given(TARGETS)))
    assert_allclose(runs.params, np.linalg.lstsq(X, TARGETS.T)[0].T, 1e-4, 1e-5)


def test_many_starts_are_ranked_by_their_cost():
    def wells(p):
        return (p["w"] ** 2 - 1) ** 2 + p["w"] / 4 + p["other"] ** 2

    runs = jaxgd.sweep(wells, {"w": each([2, 0.5, -2]), "other": 1})
    left, _, right = np.sort(np.roots([4, 0, -4, 1 / 4]))
    assert_allclose(runs.params["w"][::2], [right, left], 1e-5)
    assert (runs.best.params["w"] < 0, runs.best.edges) == (True, ())
    listed = jaxgd.sweep(wells, each([{"w": w, "other": 1} for w in (2, 0.5, -2)]))
    assert_array_equal(listed.params["w"], runs.params["w"])


@pytest.mark.parametrize("table", [np.asarray, jnp.asarray], ids=["groups", "traced"])
def test_a_cross_validated_lasso_matches_scikit_learn(float64, table):
    (X, y), penalties = load_diabetes(return_X_y=True, scaled=False), np.geomspace(0.01, 30, 8)
    X, y = X[:440], y[:440]
    train, held = np.array([*KFold(2).split(X)]).swapaxes(0, 1)

    def held_out(model, fold):
        return costs.least_squares(model, table(X[held])[fold], table(y[held])[fold])

    data, zeros = (each(a[train], "fold") for a in (X, y)), Linear.zeros(10, intercept=True)
    runs = jaxgd.sweep(costs.least_squares, zeros, *data, over={"l1": penalties}, score=held_out)
    peer = LassoCV(alphas=penalties, cv=2, tol=1e-13, max_iter=10**6).fit(X, y)
    assert_allclose(2 * runs.to_grid(runs.score), peer.mse_path_[::-1], 1e-6)
    assert runs.best.settings["l1"] == peer.alpha_
    assert list(runs.summary("pandas").columns) == ["l1", "mean", "std", "failures", "seeds"]


def test_costs_on_different_data_cannot_rank_the_lanes():
    with pytest.raises(ValueError, match=r"changes along each.*Pass score="):
        _ = jaxgd.sweep(squares, np.zeros(3), X, each(TARGETS)).best


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
def test_a_lane_on_minibatches_equals_its_own_run(seeds):
    options = {"optimizer": "adam", "batch_size": 7, "steps": 30}
    runs = jaxgd.sweep(squares, np.zeros(3), X, each(TARGETS), over={"seed": seeds}, **options)
    alone = jaxgd.minimize(squares, np.zeros(3), X, TARGETS[2], seed=seeds[-1], **options)
    assert_allclose((*runs[-1].params, runs.cost[-1]), (*alone.params, alone.cost), 1e-4)


def test_a_sweep_continues_and_resumes(tmp_path):
    run = functools.partial(jaxgd.sweep, squares, learning_rate=0.1)
    starts, data = each(np.eye(3)[:2], "start"), (X, each(TARGETS))
    half = run(starts, *data, steps=5, checkpoint=tmp_path)
    whole = run(starts, *data, steps=10)
    assert_allclose(run(jaxgd.load(tmp_path), *data, steps=5).params, whole.params, 1e-5)
    with pytest.raises(ValueError, match="pass the same arguments"):
        run(half, X, each(TARGETS[:2]), steps=5)
    with pytest.raises(ValueError, match=r"in its data\[1\]"):
        run(starts, X, each(TARGETS * [[1], [1], [2]]), steps=5, checkpoint=tmp_path)


def test_an_integer_axis_is_traced_only_where_that_is_safe():
    def traces(target):
        seen = set()

        def cost(w, k):
            seen.add(k if isinstance(k, int) else "traced")
            return (w - target(k)) ** 2

        runs = jaxgd.sweep(cost, 0.0, over={"k": [1, 2, 12]})
        assert_allclose(runs.params, [target(k) for k in (1, 2, 12)], 1e-5)
        return not seen & {2, 12}

    assert traces(lambda k: (jnp.arange(40) % 13 == k) @ np.arange(40.0))
    assert traces(lambda k: jnp.arange(13.0)[k] + k / 7)
    assert not traces(lambda k: 10**-k * 1.0)
    assert not traces(lambda k: k * 10**9 * 1e-9)
    assert not traces(lambda k: jnp.arange(20.0)[:k].sum())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ((each(np.ones((2, 40, 3))), each(TARGETS)), "X has 2 entries, y has 3 entries"),
        ((X, each(1.0)), "y has none"),
        ((X, each([])), "y has none"),
        ((X, each([y, y[1:]])), "differ in shape"),
        ((X, each(TARGETS, "seed")), "jaxgd's own axes"),
        ((X, each(np.tile(1.7e9 + y, (2, 1)))), "float64"),
    ],
)
def test_bad_entries_are_named(data, words):
    with pytest.raises(ValueError, match=words):
        jaxgd.sweep(squares, np.zeros(3), *data)


def test_minimize_points_to_sweep():
    with pytest.raises(TypeError, match=r"call jaxgd\.sweep"):
        jaxgd.minimize(squares, np.zeros(3), X, each(TARGETS))
