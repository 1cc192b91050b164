"""Means and sums of products, in one pass and without cancellation on large offsets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, namespace
from jaxgd.linalg.backend import EPS, argmax, divide, squares
from jaxgd.linalg.data.rows import Rows, dispatched

_SAMPLE = 128


class Centre(NamedTuple):
    """The weighted mean of the columns of X and y, as `origin + offset`: twice the digits.

    Without an intercept, both are zero.
    """

    weight: Array  # the total
    origin: Array  # (d + k,)
    offset: Array  # (d + k,)

    def intercept(self, coef: Array) -> Array:
        """For `coef` of shape (..., d, k)."""
        d, mean = coef.shape[-2], self.origin + self.offset
        return mean[d:] - mean[:d] @ coef

    def rounding(self, d: int) -> Array:
        """How much of each centred column's length may be mere rounding of its offset."""
        return EPS / 2 * abs(self.origin[:d]) * self.weight**0.5


class Moments(NamedTuple):
    """Weighted sums of products, about the centre."""

    centre: Centre
    gram: Array  # XᵀX, (d, d)
    cross: Array  # Xᵀy, (d, k)
    spread: Array  # the diagonal of yᵀy, (k,)
    sizes: Array  # the diagonal of XᵀX about the origin, to which rounding errors are relative


def recentred(rows: Rows) -> Rows:
    """The rows, read from an origin near their mean if they have an intercept."""
    return replace(rows, origin=_origin(rows)) if rows.intercept else rows


@dispatched
def _origin(rows: Rows) -> Array:
    """Near the mean. A constant column's is its value, so that it centres to exactly zero."""
    xp = rows.xp
    heaviest = 0 if rows.weights is None else argmax(rows.chosen_weights)
    X, y, weight = rows.read(slice(heaviest, heaviest + 1) if xp is np else jax.ds(heaviest, 1))
    anchor = xp.concatenate([X[0], y[0]])
    weight = 1.0 if weight is None else weight[0, 0]
    if rows.axes:
        anchors, weights = jax.lax.all_gather((anchor, weight), rows.axes)
        anchor, weight = anchors[argmax(weights)], weights.max()

    size = min(_SAMPLE, max(24, 2**17 // rows.d))
    X, y, weights = rows.read(slice(None, None, -(-rows.n // size)))
    moved = xp.concatenate([X, y], axis=1) - anchor
    weights = xp.ones(len(y)) if weights is None else weights[:, 0]
    sums = weights.sum(), weights @ moved, weights @ moved**2
    total, first, second = jax.lax.psum(sums, rows.axes) if rows.axes else sums
    shift = divide(first, total + weight)
    mean, variance = anchor + shift, divide(second, total + weight) - shift**2
    # Zero is near enough for most columns. It saves a copy, and rounds nothing.
    return xp.where(mean**2 <= 4 * variance, 0, mean)


@dispatched
def measure(rows: Rows, *, rough: bool = False) -> Moments:
    """The moments, in float64. `rough` asks for a few digits at an accelerator's top speed."""
    if rough:
        return about_the_mean(rows, rows.sum(partial(products, inner=_roughly), dtype=np.float32))
    return about_the_mean(rows, rows.sum(products, sparse=True))


def _inner(a: Array, b: Array) -> Array:
    if isinstance(b, jax.Array) and a.shape[1] <= 4:  # a GPU's matrix product is slow this thin
        return jnp.stack([(column[:, None] * b).sum(0) for column in a.T])
    product = a.T @ b
    return product.toarray() if hasattr(product, "toarray") else product


def _roughly(a: Array, b: Array) -> Array:
    b = b.astype(jnp.bfloat16)
    if a.shape[1] <= 4:
        return _inner(a, b)
    return jnp.matmul(a.astype(b.dtype).T, b, precision="default", preferred_element_type=a.dtype)


def products(X: Array, y: Array, weights: Array | None, inner: Callable = _inner) -> Any:
    xp = namespace(y)
    if weights is None:
        ones = xp.ones_like(y[:, :1])
    else:
        ones = xp.sqrt(weights)
        X, y = X * ones, y * ones
    side = xp.concatenate([y, ones], axis=1)
    return inner(X, X), inner(side, X).T, squares(y), ones[:, 0] @ side


def about_the_mean(rows: Rows, totals: Any) -> Moments:
    """Moments from the totals of `products`."""
    xp, d = rows.xp, rows.d
    gram, cross, spread, sums = (total.astype(np.float64, copy=False) for total in totals)
    weight, sizes = sums[-1], gram.diagonal()
    if not rows.intercept:
        zero = xp.zeros(d + len(spread))
        return Moments(Centre(weight, zero, zero), gram, cross[:, :-1], spread, sizes)
    sums = xp.concatenate([cross[:, -1], sums[:-1]])
    offset = divide(sums, weight)
    gram = gram - sums[:d, None] * offset[:d]
    cross = cross[:, :-1] - sums[:d, None] * offset[d:]
    spread = spread - sums[d:] * offset[d:]
    return Moments(Centre(weight, rows.origin, offset), gram, cross, spread, sizes)
