"""A CPU's row tiles beside the XLA path and the hand-derived rule, on sizes that fit no tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxgd
from jaxgd import Linear, Status, costs
from tests.examples import rounding
from tests.fastpaths.cases import both, by_hand, log_cosh, ridged, table

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tiles are for a CPU")
START = Linear.zeros(5, intercept=True)


@pytest.fixture
def small_tiles(tune):
    tune(tiled_entries=0, tile_predictions=64)


@pytest.mark.parametrize("scale", [1.0, 300.0])
def test_a_large_sweep_takes_the_hand_derived_steps(scale, dtype):
    (X, y), rates = table(33_003, 5, scale), np.geomspace(1e-3, 0.1, 64) / scale
    start, tolerance = Linear.zeros(5, intercept=True), rounding(dtype)
    runs = jaxgd.sweep(ridged, start, X.astype(dtype), y, learning_rate=rates, steps=2)
    assert runs.path == "row_tiles"
    H, W = np.c_[X, np.ones(len(X))], np.zeros((64, 6))
    for _ in range(2):
        W -= rates[:, None] * ((expit(W @ H.T) - y) @ H + 3 * W * [1, 1, 1, 1, 1, 0]) / len(X)
    z = W @ H.T
    cost = (np.logaddexp(0, z) - y * z).mean(1) + 1.5 * (W[:, :5] ** 2).sum(1) / len(X)
    np.testing.assert_allclose(runs.cost, cost, rtol=tolerance)
    assert (abs(runs.params.coef - W[:, :5]).max(1) <= tolerance * abs(W).max(1)).all()
    np.testing.assert_allclose(runs.params.intercept, W[:, 5], rtol=tolerance)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("cost", "start", "options"),
    [
        (log_cosh, START, {"steps": 600, "optimizer": functools.partial(optax.sgd, momentum=0.9)}),
        (by_hand, {"w": jnp.zeros(5), "b": 0.0, "scale": 0.0}, {"steps": 600}),
        (ridged, START, {"learning_rate": 1, "tolerance": 3e-4}),
    ],
)
def test_one_run(cost, start, options):
    both("row_tiles", jaxgd.minimize, cost, start, *table(1001, 5), **options)


@pytest.mark.usefixtures("small_tiles")
def test_many_tiles_add_up_without_drift():
    fit = jaxgd.minimize(ridged, START, *table(400_000, 5), steps=0)
    assert (fit.path, float(fit.cost)) == ("row_tiles", pytest.approx(np.log(2), rel=1e-6))


@pytest.mark.usefixtures("small_tiles", "float64")
@pytest.mark.parametrize(("kind", "path"), [(np.float32, "row_tiles"), (np.float64, "loop")])
def test_float32_data_with_float64_on(kind, path):
    X, y = table(1001, 5)
    start = Linear(np.zeros(5, kind), np.zeros((), kind))
    both(path, jaxgd.minimize, ridged, start, X, y.astype(np.float32), steps=600)


@pytest.mark.usefixtures("small_tiles")
def test_a_swept_penalty_and_a_lane_that_fails():
    over = {"lam": [100.0, 300.0], "learning_rate": [0.5, 30]}
    data = table(1001, 5)
    runs, _ = both("row_tiles", jaxgd.sweep, costs.logistic, START, *data, over=over, steps=99)
    assert runs.status[-1] == Status.DIVERGED


@pytest.mark.usefixtures("small_tiles")
def test_a_bad_row_in_the_last_tile_is_named():
    X, y = table(1001, 5)
    X[1000, 2] = np.nan
    with pytest.raises(jaxgd.ConvergenceError, match=r"X.*row 1,?000"):
        jaxgd.minimize(ridged, START, X, y, learning_rate=1)


@pytest.mark.usefixtures("small_tiles")
def test_a_cost_that_prints_still_does(capsys):
    def talking(model, X, y):
        jax.debug.print("at {}", model.intercept)
        return costs.logistic(model, X, y)

    assert jaxgd.minimize(talking, START, *table(1001, 5), steps=1).path == "loop"
    jax.effects_barrier()
    assert "at 0.0" in capsys.readouterr().out


def test_small_data_and_other_costs_are_left_to_xla():
    def cosine(w, X, y):
        return jnp.mean(jnp.cos(X @ w - y))

    for cost, start, rows in ((ridged, START, 1001), (cosine, np.zeros(5), 33_003)):
        runs = jaxgd.sweep(cost, start, *table(rows, 5), learning_rate=np.ones(64), steps=1)
        assert runs.path == "loop"
