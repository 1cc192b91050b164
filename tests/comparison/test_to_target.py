"""`compare` with no known minimum, against runs of the settings that it reports."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxgd

rng = np.random.default_rng(0)
X = np.float32(rng.normal(size=(400, 3)) * [0.03, 1, 10])
y = np.float32(X @ [30, 1, 0.1] + rng.normal(size=400) / 10)


def cost(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def held_out(w):
    return cost(w, X[300:], y[300:])


def compare(**options):
    usual = {"score": held_out, "target": 0.05, "batch_size": 20, "max_steps": 300, "trials": 16}
    return jaxgd.compare(cost, np.zeros(3), X[:300], y[:300], **usual | options)


def test_optimizers_are_ranked_by_their_steps_over_seeds():
    import matplotlib.figure

    result = compare(optimizers=["descent", optax.adam], seeds=3)
    best, table = result.best, result.table()
    assert (best.name, result["descent"].reached) == ("adam", False)  # κ is 100,000
    runs = jaxgd.sweep(
        cost, np.zeros(3), X[:300], y[:300], optimizer=optax.adam, batch_size=20, steps=300,
        over={"seed": range(3)}, record={"score": held_out}, history=best.history.step,
        **best.settings,
    )  # fmt: skip
    steps = runs.history.step[(runs.history["score"] <= 0.05).argmax(1)]
    assert_array_equal(best.seed_steps, steps)
    assert table.loc[0, ["steps_min", "steps", "steps_max"]].tolist() == sorted(steps)
    assert table["reached"].tolist() == [3, 0]
    assert 0 < table["seconds_min"][0] <= best.seconds
    assert "3 of 3" in repr(result)
    ax = jaxgd.plot.comparison(result, ax=matplotlib.figure.Figure().subplots())
    assert_array_equal(ax.lines[0].get_ydata(), np.median(best.history["score"], axis=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "the score to reach"),
        ({"score": None}, "with score= and target="),
        ({"steps": 5}, "Its length is max_steps"),
        ({"target": 1e9, "optimizers": ["descent"]}, "at the target already"),
    ],
)
def test_a_comparison_that_means_nothing_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**options)
