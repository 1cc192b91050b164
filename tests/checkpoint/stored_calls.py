"""The calls behind the stored folders. They must stay as they are, or the folders refuse them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

X = np.float32(np.arange(96).reshape(32, 3) * 7 % 11 - 5) / 4
y = X @ np.float32([1, -2, 0.5]) + np.float32(np.arange(32) % 3) / 8


def squares(w, X, y, lam=0.0):
    return jnp.mean((X @ w - y) ** 2) + lam * jnp.sum(w**2)


def smooth(w, X, y):
    return jnp.mean(jnp.sqrt(1 + (X @ w - y) ** 2))


def jittered(w, X, y, key):
    return squares(w, X, y + 0.1 * jax.random.normal(key, y.shape))


def start(key):
    return jax.random.normal(key, (3,))


def held_out(w):
    return squares(w, X[:8], y[:8])


def converging(**options):
    return jaxgd.minimize(smooth, np.zeros(3), X, y, learning_rate=0.05, **options)


def line_search(**options):
    return jaxgd.minimize(smooth, np.zeros(3), X, y, optimizer=optax.lbfgs(), steps=6, **options)


def failing(**options):
    return jaxgd.minimize(smooth, np.zeros(3), X, y, max_steps=200, **options)


def training(**options):
    options |= {"score": held_out, "patience": 50, "record": {"first": lambda w: w[0]}}
    common = {"optimizer": optax.adam, "batch_size": 5, "steps": 60, "history": range(0, 61, 20)}
    return jaxgd.minimize(jittered, start, X, y, seed=3, **common, **options)


def pruned(**options):
    over = {"learning_rate": [1e-3, 0.01, 0.03, 0.1], "seed": [0, 5]}
    common = {"optimizer": optax.adam, "batch_size": 8, "steps": 160, "history": False}
    return jaxgd.sweep(smooth, start, X, y, over=over, prune=True, **common, **options)


def reduced(**options):
    over = {"learning_rate": [1e-3, 0.01, 3.0], "lam": [0.0, 0.5]}
    options |= {"score": functools.partial(squares, X=X, y=y, lam=0.0), "history": False}
    return jaxgd.sweep(squares, np.zeros(3), X, y, over=over, steps=40_000, l1=0.01, **options)


def without_fold(w, X, y, fold):
    return jnp.mean((jnp.arange(32) % 2 != fold) * jnp.sqrt(1 + (X @ w - y) ** 2))


def folds(**options):
    return jaxgd.sweep(without_fold, np.zeros(3), X, y, over={"fold": [0, 1]}, **options)


def many_fits(**options):
    def curve(w, x, y):
        return jnp.sum((w[0] * jnp.exp(w[1] * x) - y) ** 2)

    curves = np.float32([[1], [20], [300]]) * np.exp(np.float32([[-1], [0.5], [2]]) * X[:, 0])
    return jaxgd.sweep(
        curve, np.ones(2), X[:, 0], jaxgd.each(curves + y), bounds=(-5, 250), **options
    )


def stateful(**options):
    def cost(w, X, y, model_state):
        key, own = jax.random.split(model_state["key"])
        return jittered(w, X, y, own), {"key": key, "count": model_state["count"] + 1}

    stream = jaxgd.stream(lambda step: (X[step % 4 :: 4], y[step % 4 :: 4]))
    options |= {"model_state": {"key": jax.random.key(1), "count": 0}, "steps": 40}
    return jaxgd.sweep(cost, np.zeros(3), stream, learning_rate=[0.01, 0.1], **options)
