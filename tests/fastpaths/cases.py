"""Data and costs on which a kernel is held against the XLA path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd import Status, costs


def table(n, d, scale=1.0):
    rng = np.random.default_rng(n + d)
    X = rng.normal(size=(n, d)).astype(np.float32)
    return scale * X, (X @ np.linspace(-1, 2, d) / d**0.5 + rng.normal(size=n) > 0.3).astype(int)


def both(path, call, *args, tolerance=2e-5, **options):
    ours, theirs = (call(*args, fast=fast, **options) for fast in (True, False))
    assert set(np.ravel(ours.path)) == {path}
    np.testing.assert_array_equal(ours.status, theirs.status)
    well = np.asarray(theirs.status) <= Status.COMPLETED
    for mine, other in zip(*(jax.tree.leaves(r.params) for r in (ours, theirs)), strict=True):
        mine, other = np.asarray(mine)[well], np.asarray(other)[well]
        np.testing.assert_allclose(mine, other, atol=tolerance * abs(other).max(), rtol=0)
    if "steps" in options:
        mine, other = (np.asarray(r.history.cost)[well] for r in (ours, theirs))
        np.testing.assert_allclose(mine, other, rtol=tolerance, atol=1e-7)
    return ours, theirs


def by_hand(params, X, y, *, delta=0.7):
    residual = (y - X @ params["w"] - params["b"]) * jnp.exp(-params["scale"])
    losses = optax.huber_loss(residual, delta=delta) + params["scale"]
    return losses.mean() + 0.01 * params["w"] @ params["w"]


ridged = functools.partial(costs.logistic, lam=3.0)
log_cosh = costs.linear_model(lambda z, y: optax.log_cosh(z, y.astype(float)))
