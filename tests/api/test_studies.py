"""Slicing and adding sweeps, sampling, and tuning."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgd
from jaxgd import Status

RATES = [0.01, 0.1, 0.3, 50]


def start(key, width):
    return jnp.ones(width)


def bowl(w, gain=1.0):
    return gain * len(w) * jnp.sum(w**2) / 2


@functools.cache
def study():
    over = {"width": [2, 4], "seed": [0, 1]}
    return jaxgd.sweep(bowl, start, learning_rate=RATES, over=over, steps=5)


@given(
    st.slices(16)
    | st.lists(st.integers(-16, 15))
    | st.lists(st.booleans(), min_size=16, max_size=16)
)
def test_a_selection_has_its_lanes(index):
    runs, lanes = study(), np.arange(16)[index]
    some = runs[index]
    assert len(some) == len(some.table()) == len(lanes)
    assert_array_equal(some.cost, runs.cost[lanes])
    for fit, lane in zip([*some, *(some + runs[:1])], [*lanes, *lanes, 0], strict=True):
        rate, width = runs.settings["learning_rate"][lane], runs.settings["width"][lane]
        assert (fit.settings["learning_rate"], fit.status) == (rate, runs.status[lane])
        assert_allclose(fit.params, np.full(width, (1 - rate * width) ** 5), rtol=1e-4)
        assert_array_equal(fit.history.cost, runs[lane].history.cost)


def test_where_and_best_by():
    runs = study()
    wide = runs.where(width=4, learning_rate=[0.1, np.float32(0.3)])
    assert (wide.shape, wide.params.shape) == ((2, 1, 2), (4, 4))
    assert wide.to_grid(wide.settings["learning_rate"])[:, 0, 0].tolist() == [0.1, 0.3]
    assert {w: fit.settings["learning_rate"] for w, fit in runs.best_by("width").items()} == {
        2: 0.3,
        4: 0.3,
    }
    assert [*runs.best_by("learning_rate", "width")] == [(r, w) for r in RATES[:3] for w in (2, 4)]
    assert jaxgd.sweep(bowl, wide, steps=5).steps.tolist() == [10] * 4
    with pytest.raises(ValueError, match=r"No lane has width=3: its values are \[2, 4\]"):
        runs.where(width=3)
    with pytest.raises(ValueError, match="no axis 'depth'"):
        runs.best_by("depth")
    with pytest.raises(jaxgd.ConvergenceError, match="No lane is healthy"):
        _ = runs[:0].best


def test_a_grid_grows_and_its_winner_leaves_the_edge():
    run = functools.partial(jaxgd.sweep, bowl, np.ones(1), steps=3)
    first = run(learning_rate=[0.2, 0.9])
    both = first + run(learning_rate=1.5, over={"seed": [3]})
    assert (first.best.edges, both.best.edges) == (("learning_rate",), ())
    assert both.table()[["learning_rate", "seed"]].values.tolist() == [[0.2, 0], [0.9, 0], [1.5, 3]]
    with pytest.raises(ValueError, match="Only one of the sweeps has a score"):
        first + run(learning_rate=[1.0], score=bowl)


def test_costs_are_compared_only_where_the_cost_is_the_same():
    one, two = (
        jaxgd.sweep(bowl, np.ones(1), learning_rate=RATES, over={"gain": [gain]}, steps=3)
        for gain in (3.0, 10.0)
    )
    with pytest.raises(ValueError, match="changes along gain"):
        _ = (one + two).best
    assert (one + two).best_by("gain")[10].settings == {"learning_rate": 0.1, "gain": 10}


POINTS = [
    {"optimizer": optax.adam, "learning_rate": 0.1, "b1": 0.5},
    {"optimizer": optax.adam, "learning_rate": 0.1, "b1": 0.8},
    {"optimizer": optax.sgd, "learning_rate": 0.05, "momentum": 0.5, "nesterov": True},
    {"optimizer": optax.lbfgs, "memory_size": 2},
]


def test_optimizers_with_different_keywords_share_a_sweep(tmp_path):
    def cost(w):
        return jnp.sum(jnp.cosh(w * jnp.arange(1, 3)))

    runs = jaxgd.sweep(cost, np.ones(2), over=POINTS, steps=3, checkpoint=tmp_path)
    for fit, point in zip(jaxgd.sweep(cost, runs, steps=3), POINTS, strict=True):
        own = point["optimizer"](**{n: v for n, v in point.items() if n != "optimizer"})
        assert fit.settings == point
        assert_allclose(
            fit.params, jaxgd.minimize(cost, np.ones(2), optimizer=own, steps=6).params, 1e-3, 1e-5
        )
    assert len(runs.where(optimizer="adam")) == len(runs.where(optimizer=optax.adam)) == 2
    assert jaxgd.load(tmp_path)[3].settings == {"optimizer": "lbfgs", "memory_size": 2}
    assert runs.summary()["b1"].isna().sum() == 2
    frame = pd.DataFrame(POINTS[:3]).assign(optimizer=["adam", "adam", "sgd"])
    assert_array_equal(jaxgd.sweep(cost, np.ones(2), over=frame, steps=3).cost, runs.cost[:3])
    with pytest.raises(ValueError, match="Nothing takes the axis 'b1'"):
        jaxgd.sweep(cost, np.ones(2), over=[*POINTS, {"optimizer": "sgd", "b1": 0.5}], steps=1)


@given(st.integers(0, 2**32 - 1))
def test_a_sample_is_stratified(seed):
    space = {"rate": stats.loguniform(1e-4, 1), "depth": stats.randint(1, 5), "kind": ["a", None]}
    points = pd.DataFrame(jaxgd.sample(space | {"shift": stats.Normal(mu=3)}, 64, seed=seed))
    assert_array_equal(np.sort(-16 * np.log10(points["rate"])).astype(int), range(64))
    assert_array_equal(np.sort(64 * stats.norm.cdf(points["shift"], 3)).astype(int), range(64))
    assert points["depth"].value_counts().to_dict() == dict.fromkeys([1, 2, 3, 4], 16)
    assert points["kind"].isna().sum() == 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxgd.sample({"a": stats.norm}, 4), "needs its parameters"),
        (lambda: jaxgd.sample({"a": stats.loguniform(1, 0)}, 4), "needs its parameters"),
        (lambda: jaxgd.sample({"a": [1]}, 10**9), "from 1 to 1,000,000"),
        (lambda: jaxgd.sample([1], 4), "A space maps"),
        (lambda: jaxgd.sweep(bowl, 1.0, over={"gain": stats.norm()}), "jaxgd.sample"),
        (lambda: jaxgd.tune(bowl, 1.0, over={"seed": [0, 1]}), "nothing to tune"),
        (lambda: jaxgd.tune(bowl, 1.0, jaxgd.stream(iter([])), over={"l1": [1]}), "one pass"),
    ],
)
def test_a_bad_space_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def valley(w):
    return jnp.sum(jnp.array([1.0, 9]) * w**2) / 2


def test_tuning_closes_in_on_the_best_rate(tmp_path):
    space = {"learning_rate": stats.loguniform(1e-6, 100), "seed": [0, 1]}
    run = functools.partial(jaxgd.tune, valley, np.ones(2), over=space, trials=128, steps=64)
    runs, rates = run(checkpoint=tmp_path), np.geomspace(0.1, 0.25, 10**4)
    best = rates[((1 - rates) ** 128 + 9 * (1 - 9 * rates) ** 128).argmin()]
    assert (len(runs), runs.best.edges) == (256, ())
    assert runs.best.settings["learning_rate"] == pytest.approx(best, 0.05)
    assert (runs.status[:64] != Status.PRUNED).all()
    assert (runs.status[64:] == Status.COMPLETED).mean() <= 0.25
    assert_array_equal(run(checkpoint=tmp_path).cost, runs.cost)


def test_a_winner_on_the_edge_is_reported():
    space = {"learning_rate": stats.loguniform(1e-5, 1e-3), "optimizer": ["sgd", "momentum"]}
    with pytest.warns(UserWarning, match="learning_rate=.* on the edge"):
        runs = jaxgd.tune(valley, np.ones(2), over=space, trials=64, steps=16, prune=False)
    assert (runs.best.edges, runs.best.settings["optimizer"]) == (("learning_rate",), "momentum")
    assert runs.settings["learning_rate"].max() <= 1e-3


def test_no_point_is_tried_twice():
    runs = jaxgd.tune(valley, np.ones(2), over={"learning_rate": [0.01, 0.2]}, steps=16)
    assert sorted(runs.settings["learning_rate"]) == [0.01, 0.2]
