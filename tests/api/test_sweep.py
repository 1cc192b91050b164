"""Every lane equals its single run, and the results answer a researcher's questions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import jaxgd
from jaxgd import Linear, Status, costs
from tests.examples import X, Y, assert_close, line, network_cost, network_start, regression

H, y = regression()
RATES = [0.01, 0.1, 0.3, 0.5]


def test_the_line_over_four_rates(fast, dtype):
    runs = jaxgd.sweep(line, (0, 0), X, Y, learning_rate=RATES, fast=fast)
    assert list(runs.status) == [Status.CONVERGED] * 3 + [Status.DIVERGED]
    assert runs.best.settings == {"learning_rate": 0.3}
    assert not runs.best.at_edge
    for rate, lane in zip(RATES, runs, strict=True):
        alone = jaxgd.minimize(line, (0, 0), X, Y, learning_rate=rate, fast=fast, check=False)
        assert (lane.status, lane.steps) == (alone.status, alone.steps)
        assert_close((lane.params, lane.history), (alone.params, alone.history), 1e-5)


def test_tables_and_repr():
    runs = jaxgd.sweep(line, (0, 0), X, Y, learning_rate=RATES)
    assert "4 lanes over learning_rate: 3 CONVERGED, 1 DIVERGED" in repr(runs)
    table = runs.table()
    assert list(table.columns) == ["learning_rate", "status", "steps", "cost"]
    assert list(table["status"]) == ["CONVERGED"] * 3 + ["DIVERGED"]
    assert runs.table("polars")["learning_rate"].to_list() == RATES
    history = runs.history_table()
    assert list(history[history["learning_rate"] == 0.5]["cost"]) == list(runs[3].history.cost)
    assert jax.tree.map(lambda leaf: leaf, runs).best.steps == runs.best.steps
    with pytest.raises(ValueError, match="read-only"):
        runs.cost[0] = 0


def test_a_table_tells_ready_optimizers_apart():
    over = {"optimizer": [optax.sgd(0.1), optax.sgd(0.01), optax.sgd]}
    table = jaxgd.sweep(line, (0, 0), X, Y, over=over, steps=1).table()
    assert list(table["optimizer"]) == ["optimizer[0]", "optimizer[1]", "sgd"]


def test_lanes_that_turn_nan_harm_no_other():
    def cost(w):
        return w - jnp.log(w)

    runs = jaxgd.sweep(cost, 3, learning_rate=[10, 0.1, 20, 0.5])
    assert list(runs.status) == [Status.NON_FINITE, Status.CONVERGED] * 2
    np.testing.assert_allclose(runs.params[1::2], 1, rtol=1.1e-4)
    assert runs.best.settings["learning_rate"] == 0.5
    with pytest.raises(jaxgd.ConvergenceError, match=r"No lane is healthy.* 4 NON_FINITE"):
        _ = jaxgd.sweep(cost, 3, learning_rate=[10, 20, 30, 40]).best


def test_lanes_that_leave_the_batch_keep_their_results(tune):
    options = {"learning_rate": np.geomspace(0.01, 0.5, 16), "fast": False}
    together = jaxgd.sweep(line, (0, 0), X, Y, **options)
    tune(shrink_operations=0)
    shrinking = jaxgd.sweep(line, (0, 0), X, Y, **options)
    assert list(shrinking.steps) == list(together.steps)
    np.testing.assert_allclose(shrinking.params, together.params, rtol=1e-4)
    np.testing.assert_allclose(shrinking.history.cost, together.history.cost, rtol=1e-4)


def validation(params):
    return network_cost(params, *regression(seed=0, rows=60))


STUDY = {"learning_rate": [0.003, 0.03], "width": [2, 8], "gain": [0.5, 1.0], "seed": [0, 7]}
TRAINING = {"optimizer": optax.adam, "batch_size": 16, "score": validation}


@pytest.fixture(scope="module")
def study():
    return jaxgd.sweep(network_cost, network_start, H, y, over=STUDY, steps=60, **TRAINING)


def test_every_lane_of_a_study_equals_its_single_run(study):
    assert study.shape == (2, 2, 2, 2)
    assert study[1].settings == {"learning_rate": 0.003, "width": 2, "gain": 0.5, "seed": 7}
    for lane in study:
        rate, width, gain, seed = lane.settings.values()
        start = functools.partial(network_start, width=width, gain=gain)
        options = {"learning_rate": rate, "seed": seed, "steps": 60, **TRAINING}
        alone = jaxgd.minimize(network_cost, start, H, y, **options)
        for name in ("params", "cost", "score", "history"):
            assert_close(getattr(lane, name), getattr(alone, name), 1e-4)
    with pytest.raises(ValueError, match="differ in shape"):
        _ = study.params


def test_settings_are_ranked_by_their_mean_over_seeds(study):
    scores = study.to_grid(study.score)
    winner = np.unravel_index(scores.mean(-1).argmin(), (2, 2, 2))
    assert study.best.score == scores[winner].min()
    assert study.best.edges == ("learning_rate", "width", "gain")
    top = study.summary().iloc[0]
    assert (top["failures"], top["seeds"]) == (0, 2)
    assert top["mean"] == pytest.approx(scores[winner].mean())
    assert top["std"] == pytest.approx(scores[winner].std(ddof=1), rel=1e-4)


def test_a_sweep_continues(study):
    first = jaxgd.sweep(network_cost, network_start, H, y, over=STUDY, steps=20, **TRAINING)
    both = jaxgd.sweep(network_cost, first, H, y, steps=40, **TRAINING)
    assert list(both.steps) == [60] * 16
    assert_close((both.score, both.history), (study.score, study.history), 1e-5)


def test_a_lucky_seed_does_not_win():
    def start(key, spread):
        return 1 + spread * (jax.random.normal(key) ** 2 - 0.5)

    over = {"spread": [0.0, 2.0], "seed": range(20)}
    runs = jaxgd.sweep(lambda w: w**2, start, over=over, steps=0)
    assert runs.settings["spread"][runs.cost.argmin()] == 2
    assert runs.best.settings["spread"] == 0


def test_a_swept_penalty_stays_on_the_fast_path_and_needs_a_score():
    H, y = regression(rows=3000)
    over = {"lam": [0.0, 100.0, 1e4], "learning_rate": [0.1, 0.2]}
    runs = jaxgd.sweep(costs.least_squares, Linear.zeros(3), H, y, over=over)
    assert runs.path.startswith("quadratic")
    for lane in runs:
        assert_close(lane.params, jaxgd.linalg.ridge(H, y, lane.settings["lam"]), 1.1e-4)
    with pytest.raises(ValueError, match=r"changes along lam.* Pass score="):
        _ = runs.best
    with pytest.raises(ValueError, match="zero or more"):
        jaxgd.sweep(costs.least_squares, Linear.zeros(3), H, y, over={"lam": [1.0, -1.0]}, steps=1)


def drift(w, eps=1.0):
    """At rate α, n steps of plain descent go to α n eps."""
    return -eps * w


POINTS = {"learning_rate": [1.0, 2.0], "eps": [3.0, 5.0], "steps": [1, 4]}


@pytest.mark.parametrize(
    "over", [pd.DataFrame(POINTS).to_dict("records"), pd.DataFrame(POINTS), pl.DataFrame(POINTS)]
)
def test_exact_points_with_their_own_lengths(over):
    runs = jaxgd.sweep(drift, 0, over=over)
    assert list(runs.params) == [3, 40]
    assert list(runs[0].history.cost) == [0, -9]
    assert list(runs.table()["steps"]) == [1, 4]


def test_values_that_cannot_be_traced_are_grouped():
    def optimizer(learning_rate, boost, twice):
        return optax.sgd(learning_rate * (boost if boost > 1 else 1) * (2 if twice else 1))

    over = {"twice": [False, True], "boost": [0.5, 3.0], "learning_rate": [1, 10]}
    runs = jaxgd.sweep(drift, 0, optimizer=optimizer, over=over, steps=1)
    assert list(runs.params) == [1, 10, 3, 30, 2, 20, 6, 60]


def test_a_schedule_with_a_swept_peak():
    shape = optax.linear_schedule(1, 0, 4)

    def optimizer(learning_rate):
        return optax.sgd(lambda step: learning_rate * shape(step))

    runs = jaxgd.sweep(drift, 0, optimizer=optimizer, learning_rate=[1, 2], steps=4)
    assert list(runs.params) == [2.5, 5]


def test_a_name_with_two_takers_needs_a_prefix():
    options = {"optimizer": optax.adam, "learning_rate": 1, "steps": 1}
    with pytest.raises(ValueError, match=r"write 'cost\.eps' or 'optimizer\.eps'"):
        jaxgd.sweep(drift, 0, over={"eps": [1.0]}, **options)
    runs = jaxgd.sweep(drift, 0, over={"cost.eps": [1.0, 3.0], "optimizer.eps": [1.0]}, **options)
    np.testing.assert_allclose(runs.params, [1 / 2, 3 / 4], rtol=1e-4)  # Adam's g / (|g| + eps)


def test_pruning_halves_whole_settings_and_keeps_the_winner():
    def start(key):
        return jax.random.normal(key, (2,))

    options = {
        "over": {"learning_rate": np.geomspace(1e-4, 0.01, 32), "seed": range(3)},
        "steps": 160,
    }
    runs = jaxgd.sweep(line, start, X, Y, prune=True, **options)
    steps = runs.to_grid(runs.steps)
    assert (steps == steps[:, :1]).all()
    assert list(steps[:, 0]) == [10] * 16 + [20] * 8 + [40] * 4 + [80] * 2 + [160] * 2
    assert list(runs.status == Status.PRUNED) == list(runs.steps < 160)
    assert_close(runs.best.params, jaxgd.sweep(line, start, X, Y, **options).best.params, 1e-6)


def test_a_sweep_too_large_for_memory_runs_in_pools(tune):
    rates = np.linspace(1, 2, 101)
    tune(pool_bytes=40_000)
    runs = jaxgd.sweep(drift, 0, learning_rate=rates, steps=2)
    np.testing.assert_allclose(runs.params, 2 * rates, rtol=1e-6)
    np.testing.assert_allclose(runs.history.cost, -np.outer(rates, range(3)), rtol=1e-6)


def test_a_million_lanes_keep_only_their_costs():
    over = {"learning_rate": np.linspace(1, 2, 1000), "eps": np.linspace(1, 2, 1000)}
    runs = jaxgd.sweep(drift, 0, over=over, steps=2, keep="costs")
    expected = -2 * np.outer(over["learning_rate"], over["eps"] ** 2)
    np.testing.assert_allclose(runs.to_grid(runs.cost), expected, rtol=1e-5)
    assert runs.history.cost.size == 0
    with pytest.raises(ValueError, match='keep="all"'):
        _ = runs.params


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "nothing to sweep"),
        ({"over": {"decay": [1.0]}, "steps": 1}, "Nothing takes the axis 'decay'.* momentum"),
        ({"over": {"b1": [0.9]}, "optimizer": optax.adam(1)}, "pass its function"),
        ({"over": {"seed": []}}, "'seed' is empty"),
        ({"over": {"seed": [0.5]}}, "seed must be an integer"),
        ({"over": {"momentum": 0.9}}, "list of values"),
        ({"over": {"momentum": [np.nan]}}, "holds NaN"),
        ({"over": [{"seed": 1}, {"seed": 1, "steps": 2}]}, "Point 1 .* the same names"),
        ({"over": [1, 2]}, "dict of axes"),
        ({"over": {"a": range(10**5), "b": range(10**5)}}, "the limit is"),
        ({"learning_rate": [0.1, -1]}, "finite and positive"),
        ({"learning_rate": [0.1], "over": {"learning_rate": [1]}}, "given twice"),
        ({"over": {"steps": [1]}, "steps": 1}, "given twice"),
        ({"learning_rate": [0.1], "momentum": 0.9}, "no option 'momentum'"),
        ({"learning_rate": [0.1], "prune": True}, "pass steps or epochs"),
        ({"learning_rate": [0.1], "keep": "none"}, '"all" or "costs"'),
    ],
)
def test_bad_sweeps_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxgd.sweep(line, (0, 0), X, Y, **options)


def test_a_sweep_cannot_be_traced():
    with pytest.raises(TypeError, match="vmap on minimize"):
        jax.jit(lambda: jaxgd.sweep(line, (0, 0), X, Y, learning_rate=RATES))()
