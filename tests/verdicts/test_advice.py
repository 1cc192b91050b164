"""Following the remedy in a message works, and no remedy is one that the call already has."""

import functools
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from benchmarks.datasets import standardise
from jaxgd import ConvergenceError, Linear, Status
from jaxgd.costs import least_squares, logistic
from tests.examples import X, Y, line, regression

LINE = {"cost": line, "start": (0, 0), "data": (X, Y)}
FEATURES, TARGETS = regression()
RAW = {"cost": least_squares, "start": Linear.zeros(3), "data": (FEATURES * [1, 1, 1e3], TARGETS)}
CLASSES = {"cost": logistic, "start": Linear.zeros(1), "data": ([[-1.0], [1]], [0, 1])}
LOG = {"cost": lambda w: w - jnp.log(w) / 10, "start": 1.0}
LASSO = {"cost": least_squares, "start": Linear.zeros(3), "data": (FEATURES, TARGETS), "l1": 0.1}
KINK = {"cost": lambda w: (w - 1) ** 2 + 3 * abs(w), "start": 1.0}
ROOT = {"cost": lambda w: jnp.sqrt(w**2) + (w - 2) ** 2, "start": 0.0}
WELLS = {"cost": lambda w: (w**2 - 1) ** 2, "start": 0.0}
ZEROS = {"cost": lambda w: (jnp.prod(w) - 1) ** 2, "start": np.zeros(3)}
FAST, SLOW = LINE | {"learning_rate": 0.5}, LINE | {"learning_rate": 1e-6, "max_steps": 3000}
DECAYED = LINE | {"optimizer": optax.adamw(0.01, weight_decay=0.1)}
FLIPS = {"cost": lambda w: w**2 / 2, "start": 1.0, "learning_rate": 2}

# A call that fails, words of its message, and the change that they ask for, given their numbers.
CASES = [
    (FAST, r"limit of ([\d.]+)\. Lower it", lambda limit: {"learning_rate": 0.99 * limit}),
    (FAST, 'pass learning_rate="auto"', {"learning_rate": "auto"}),
    (FAST | {"steps": 9}, 'pass learning_rate="auto"', {"learning_rate": "auto"}),
    (
        FAST | {"steps": 99, "batch_size": 1, "learning_rate": 1},
        "Lower it. The smaller",
        {"learning_rate": 0.05},
    ),
    (
        LINE | {"optimizer": optax.sgd(2, 0.5)},
        "Lower the learning",
        {"optimizer": optax.sgd(0.1, 0.5)},
    ),
    (RAW, "standardising", {"data": (standardise(RAW["data"][0]), TARGETS)}),
    (SLOW, r"rate towards ([\d.]+),", lambda rate: {"learning_rate": rate}),
    (SLOW, '"auto" in place of', {"optimizer": "auto", "learning_rate": None}),
    (LASSO | {"max_steps": 5}, 'optimizer="auto"', {"optimizer": "auto"}),
    (KINK | {"optimizer": None}, "write it as l1=", {"cost": lambda w: (w - 1) ** 2, "l1": 3.0}),
    (ZEROS | {"optimizer": None}, "in place of zeros", {"start": np.array([0.5, 0.3, 0.9])}),
    (CLASSES | {"optimizer": None}, "a penalty", {"cost": functools.partial(logistic, lam=1.0)}),
    (LINE | {"max_steps": 50}, "raise max_steps", {"max_steps": 50_000}),
    (
        LASSO | {"max_steps": 5},
        r"rate towards ([\d.]+),",
        lambda r: {"learning_rate": r, "max_steps": 50},
    ),
    (CLASSES, "add a penalty", {"cost": functools.partial(logistic, lam=1.0)}),
    (FLIPS, "oscillates.* Lower it", {"learning_rate": 1.5}),
    (FLIPS, 'oscillates.*"auto"', {"learning_rate": "auto"}),
    (WELLS, "slightly different, random point", {"start": 0.01}),
    (ZEROS, "random values in place of zeros", {"start": np.array([0.5, 0.3, 0.9])}),
    (KINK, "write it as l1=", {"cost": lambda w: (w - 1) ** 2, "l1": 3.0}),
    (KINK | {"tol": 1e-3}, "pass steps= in place of tol", {"steps": 100, "tol": None}),
    (
        DECAYED,
        r"weight decay \(put it in the cost\)",
        {
            "cost": lambda w, x, y: line(w, x, y) + optax.tree.vdot(w, w) / 20,
            "optimizer": optax.adam,
        },
    ),
    (LOG | {"start": -1.0}, "Start where it is defined", {"start": 1.0}),
    (LOG | {"learning_rate": 2}, "Lower the learning rate from 2", {"learning_rate": 0.1}),
    (
        LOG | {"learning_rate": 2, "steps": 9},
        "pass bounds=",
        {"bounds": (0.1, 2)},
    ),
    (ROOT, "constant under the root", {"cost": lambda w: jnp.sqrt(w**2 + 1e-9) + (w - 2) ** 2}),
    (ROOT, "start elsewhere", {"start": 1.0}),
    (LINE | {"data": (X, [1, np.nan, 2])}, "Drop or fill", {"data": (X[::2], [1, 2])}),
    (LINE | {"start": (0, np.nan)}, "finite values", {"start": (0, 0)}),
]


def run(cost, start, data=(), optimizer="sgd", **options):
    return jaxgd.minimize(cost, start, *data, optimizer=optimizer, **options)


def message(call):
    with pytest.raises(ConvergenceError) as caught:
        run(**call)
    return str(caught.value)


@pytest.mark.parametrize(("call", "words", "change"), CASES, ids=[case[1] for case in CASES])
def test_a_remedy_works(call, words, change):
    found = re.search(words, text := message(call))
    assert found, text
    call = call | (change(*map(float, found.groups())) if callable(change) else change)
    assert run(**call).status is (Status.COMPLETED if "steps" in call else Status.CONVERGED)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (LOG | {"max_steps": 1, "optimizer": None}, "auto|learning rate"),
        (LINE | {"max_steps": 1, "optimizer": optax.lbfgs()}, "lbfgs|learning rate"),
        (LINE | {"max_steps": 5, "learning_rate": "auto"}, 'rate="auto|raise the learning rate'),
        (LINE | {"optimizer": optax.sgd(2, 0.5)}, "auto"),
        (LOG | {"learning_rate": 2, "project": lambda w: jnp.maximum(w, 0)}, "pass bounds"),
    ],
)
def test_no_remedy_is_already_taken_or_would_be_refused(call, words):
    assert not re.search(words, message(call))


def test_numpy_in_a_cost_is_told_to_use_jax():
    with pytest.raises(TypeError, match=r"Use jax\.numpy: jnp\.exp for np\.exp"):
        jaxgd.minimize(lambda w: np.exp(w) - 2 * w, 0.0)
    fit = jaxgd.minimize(lambda w: jnp.exp(w) - 2 * w, 0.0)
    assert fit.params == pytest.approx(np.log(2), rel=2e-4)
