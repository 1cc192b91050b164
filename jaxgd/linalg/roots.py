"""Any number of rows, compressed to at most d that pose the same least-squares problem.

A root keeps the digits that a Gram matrix loses, and roots merge: they serve paths, folds and
streams alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import Array, namespace, or_zero
from jaxgd.linalg.backend import EPS, divide, otherwise, squares, stop_unless_finite
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.factorisations.cholesky import factor_and_solve
from jaxgd.linalg.factorisations.spectrum import decompose
from jaxgd.linalg.moments import Centre, Moments, about_the_mean, measure, products

SMALLEST = 1e-280  # a sum of squares below this may have lost digits to underflow


class Root(NamedTuple):
    """For every w, the centred data's weighted `‖y - X w‖²` is this one's plus `leftover`."""

    X: Array  # (m, d), m ≤ d
    y: Array  # (m, k)
    leftover: Array  # (k,)
    centre: Centre
    error: Array  # relative, in XᵀX along its weakest direction, beyond the data's own rounding

    def as_rows(self) -> tuple[Array, Array]:
        """X and y, on the host, with the leftover as a last row."""
        X = np.vstack([self.X, np.zeros(self.X.shape[1])])
        return X, np.vstack([self.y, self.leftover**0.5])


def easy(condition: Array, precise: bool) -> Array:
    """Whether a Gram matrix with this condition number keeps all the digits that are wanted."""
    return condition < (1e5 if precise else 1e8)


def compress(rows: Rows, scored: bool = False) -> Root:
    """The root of recentred rows. `scored` asks for an accurate `leftover`, however small."""
    if rows.wide:
        return as_root(rows)
    return from_moments(rows, measure(rows), scored)


def from_moments(rows: Rows, moments: Moments, scored: bool = False) -> Root:
    stop_unless_finite(moments.sizes)
    attempt = _by_cholesky(moments, precise=rows.precise, scored=scored)
    return otherwise(attempt, lambda: _by_second_pass(rows, moments))


@dispatched
def _by_cholesky(moments: Moments, *, precise: bool, scored: bool) -> tuple[Root, Array]:
    centre, gram, cross, spread, sizes = moments
    factor, _, condition = factor_and_solve(gram, sizes, 0.0, cross[:, :0])
    y = factor.half_solve(cross)
    leftover = spread - squares(y)
    good = easy(condition, precise) & (sizes.min() > SMALLEST)
    if scored:
        good &= (leftover >= 1e-7 * condition * spread).all()
    return Root((factor.scale * factor.lower).T, y, leftover, centre, EPS * condition), good


@dispatched
def _by_second_pass(rows: Rows, moments: Moments) -> Root:
    """Measures again along the first pass's eigenvectors, where the Gram matrix is near diagonal.

    Weak directions then have columns of their own, so this is as accurate as a QR factorisation.
    """
    xp, d, offset = rows.xp, rows.d, moments.centre.offset
    first = decompose(or_zero(moments.gram), 1e-10)
    basis = first.basis
    guess = divide(basis.T @ moments.cross, (first.values * first.kept)[:, None])

    def rotated(X: Array, y: Array, weights: Array | None) -> Any:
        X = X - offset[:d] if rows.intercept else X
        Z = X @ basis
        present = abs(X).sum(0) if weights is None else weights[:, 0] @ abs(X)
        return products(Z, y - offset[d:] - Z @ guess, weights), present

    totals, present = rows.sum(rotated)
    again = about_the_mean(rows, totals)
    second = decompose(or_zero(again.gram), 1e-14)
    lengths = xp.sqrt(abs(second.values) * second.kept)[:, None]
    X = second.root
    y = divide(second.basis.T @ again.cross, lengths)
    leftover = xp.maximum(again.spread - squares(y), 0)
    y, X = y + X @ guess, X @ first.vectors.T * first.scale
    # A column too faint to square stays faint, and a zero one stays zero, not rounding noise.
    X = xp.where(moments.sizes > SMALLEST, X, SMALLEST * (present > 0))
    X = xp.where(xp.isfinite(moments.gram).all(), X, xp.nan)
    return Root(X, y, leftover, moments.centre, xp.asarray(EPS))


@dispatched
def as_root(rows: Rows) -> Root:
    """Few rows are their own root, once weighted and centred."""
    xp, (X, y, weights) = rows.xp, rows.read()
    total = xp.asarray(float(len(X))) if weights is None else weights.sum()
    origin = offset = xp.zeros(rows.d + y.shape[1])
    (X, mean_x), (y, mean_y) = (weighted(a, weights, rows.intercept) for a in (X, y))
    if rows.intercept:
        origin, offset = rows.origin, xp.concatenate([mean_x, mean_y])
    return Root(X, y, xp.zeros(y.shape[1]), Centre(total, origin, offset), xp.asarray(EPS))


def weighted(rows: Array, weights: Array | None, centred: bool) -> tuple[Array, Any]:
    """The rows times the roots of their weights and, if `centred`, their mean.

    Centring by a Householder reflection leaves one row fewer, instead of a dependent one.
    """
    xp, mean = namespace(rows), None
    if centred:
        n = len(rows)
        shares = xp.ones(n) / n if weights is None else weights[:, 0] / weights.sum()
        mean, tilt = shares @ rows, xp.sqrt(shares[0])
        rows = rows[1:] - (mean + tilt * rows[0]) / (1 + tilt)
        weights = None if weights is None else weights[1:]
    return rows if weights is None else xp.sqrt(weights) * rows, mean


def merge(roots: Sequence[Root], intercept: bool, precise: bool = True) -> Root:
    """The root of all the rows behind `roots`, each of which has some weight."""
    if len(roots) == 1:
        return roots[0]
    return _compress_again(_stack(tuple(roots), intercept=intercept), precise)


def uncentred(root: Root) -> Root:
    """The root of the same rows for a model with no intercept."""
    xp, d, (weight, origin, offset) = namespace(root.X), root.X.shape[1], root.centre
    mean, centre = weight**0.5 * (origin + offset)[None], Centre(weight, 0 * origin, 0 * origin)
    X, y = xp.concatenate([root.X, mean[:, :d]]), xp.concatenate([root.y, mean[:, d:]])
    return _compress_again(root._replace(X=X, y=y, centre=centre), True)


@dispatched
def _stack(roots: Sequence[Root], *, intercept: bool) -> Root:
    xp, d = namespace(roots[0].X), roots[0].X.shape[1]
    X, y, leftovers, centres, errors = zip(*roots, strict=True)
    weights, origins, offsets = map(xp.stack, zip(*centres, strict=True))
    offset = offsets[0]
    if intercept:
        between, offset = weighted(origins - origins[0] + offsets, weights[:, None], True)
        X, y = (*X, between[:, :d]), (*y, between[:, d:])
    centre = Centre(weights.sum(), origins[0], offset)
    error = xp.stack(errors).max()
    return Root(xp.concatenate(X), xp.concatenate(y), xp.stack(leftovers).sum(0), centre, error)


def _compress_again(tall: Root, precise: bool) -> Root:
    if len(tall.X) <= tall.X.shape[1]:
        return tall
    root = compress(Rows(tall.X, tall.y, precise=precise), scored=True)
    error = namespace(root.X).maximum(root.error, tall.error)
    return Root(root.X, root.y, root.leftover + tall.leftover, tall.centre, error)
