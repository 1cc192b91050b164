"""Small problems that many tests share, so that they share their compiles too."""

import jax
import jax.numpy as jnp
import numpy as np

X, Y = np.array([1.0, 2.0, 3.0]), np.array([1.0, 2.0, 2.0])
MINIMUM, LOWEST, LIMIT = (2 / 3, 1 / 2), 1 / 36, 0.36059


def line(theta, x, y):
    return 0.5 * jnp.mean((theta[0] + theta[1] * x - y) ** 2)


def form(w, A, b):
    """Any quadratic in two parameters."""
    w = jnp.stack(w)
    return 0.5 * w @ A @ w - b @ w


def regression(rows=40, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, X @ rng.normal(size=columns) + 1 + rng.normal(size=rows)


def network_start(key, width=8, gain=1.0):
    first, second = jax.random.split(key)
    return {
        "hidden": gain * jax.random.normal(first, (3, width)) / 3**0.5,
        "bias": jnp.zeros(width),
        "out": gain * jax.random.normal(second, (width,)) / width**0.5,
    }


def network_cost(params, X, y):
    return 0.5 * jnp.mean(
        (jnp.tanh(X @ params["hidden"] + params["bias"]) @ params["out"] - y) ** 2
    )


def assert_close(actual, expected, tolerance):
    """Two pytrees agree to a relative error of `tolerance`, in the norm."""
    actual, expected = (
        np.concatenate([np.ravel(leaf) * np.float64(1) for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), actual


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def rounding(dtype):
    return 300 * np.finfo(dtype).eps


def tolerance(dtype):
    """The default `tol`, with a little room for the error of its estimate."""
    return 1.1e-4 if dtype == np.float32 else 1.1e-6
