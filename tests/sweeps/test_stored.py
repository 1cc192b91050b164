"""`write` made the folders in format_1, once. Every release must read them as they are."""

import functools
from pathlib import Path

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status

FOLDERS = Path(__file__).with_name("format_1")
heavy_ball = functools.partial(optax.sgd, momentum=0.5)


def bowl(params):
    return (params["w"][0] ** 2).sum() / 2


def line(model, label, lam):
    return (model.coef**2).sum() / 2 + lam


def write(root):
    options = {"learning_rate": 0.25, "steps": 3, "record": {"first": lambda p: p["w"][0][0]}}
    start = {"w": [np.array([1, 2], "f")]}
    jaxgd.minimize(bowl, start, optimizer=heavy_ball, seed=7, checkpoint=root / "fit", **options)
    over = {"learning_rate": [0.5, 1e30], "label": ["a", "b"]}
    options = {"over": over, "steps": 3, "score": lambda model: -model.coef[0]}
    start = jaxgd.Linear(np.ones(1, "f"), columns=("x",))
    jaxgd.sweep(functools.partial(line, lam=1.0), start, checkpoint=root / "sweep", **options)


def heavy_ball_by_hand(steps):
    w, velocity, path = np.array([1.0, 2.0]), 0.0, []
    for _ in range(steps):
        path.append(w)
        velocity = 0.5 * velocity + w
        w = w - 0.25 * velocity
    return np.array([*path, w]), velocity


def test_a_stored_fit_opens():
    fit, (path, velocity) = jaxgd.load(FOLDERS / "fit"), heavy_ball_by_hand(3)
    assert (fit.status, fit.steps, fit.seed, fit.path) == (Status.COMPLETED, 3, 7, "loop")
    assert fit.settings == {"learning_rate": 0.25}
    assert_array_equal(fit.params["w"][0], path[-1])
    assert_array_equal(fit.state[0].trace["w"][0], velocity)
    assert_array_equal(fit.history.step, range(4))
    assert_array_equal(fit.history["first"], path[:, 0])
    assert_allclose(fit.history.cost, (path**2).sum(1) / 2)
    assert fit.cost == pytest.approx(fit.history.cost[-1])


def test_a_stored_fit_goes_on_with_its_momentum():
    fit = jaxgd.minimize(bowl, jaxgd.load(FOLDERS / "fit"), optimizer=heavy_ball, steps=2)
    assert_allclose(fit.params["w"][0], heavy_ball_by_hand(5)[0][-1])


def test_a_stored_sweep_opens():
    runs = jaxgd.load(FOLDERS / "sweep")
    assert runs.shape == (2, 2)
    assert runs.settings["label"].tolist() == ["a", "b", "a", "b"]
    assert runs.status[:2].tolist() == [Status.COMPLETED] * 2
    assert runs.healthy.tolist() == [True, True, False, False]
    assert runs.params.columns == ("x",)
    assert_array_equal(runs.params.coef[:2], 1 / 8)
    assert_array_equal(runs.history.cost[0], 1 + 0.25 ** np.arange(4) / 2)
    assert (runs.best.score, runs.best.settings["learning_rate"]) == (-1 / 8, 0.5)
