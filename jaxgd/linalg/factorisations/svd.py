"""The singular value decomposition of a root, which serves every λ."""

from typing import NamedTuple

import numpy as np

from jaxgd.core.backend import Array, namespace, or_zero
from jaxgd.linalg import backend
from jaxgd.linalg.backend import EPS, divide, otherwise, squares
from jaxgd.linalg.data.rows import Rows, dispatched
from jaxgd.linalg.moments import Centre, Moments, measure
from jaxgd.linalg.roots import SMALLEST, Root, as_root, easy, from_moments

# A column that others explain to this share of its length is dependent. NIST's Filip has full
# rank at 1e-10, and the rounding in a root stays near 1e-15.
RANK_CUT = 1e-13


class SVD(NamedTuple):
    """The centred, weighted X is `U diag(values) basisᵀ`.

    With a penalty `P`, `X basis = U diag(values)` and `basisᵀ P basis = diag(penalised)`.
    A `lam` below has shape (..., 1, 1), or (k,) for one λ to each target.
    """

    basis: Array  # (d, m), orthonormal if there is no `P`
    values: Array  # (m, 1), exactly zero past the rank
    y: Array  # Uᵀy, (m, k)
    centre: Centre
    error: Array  # relative, of a solution in its weakest direction
    least_lam: Array = np.float64(0)  # below which there is no answer
    penalised: Array = np.float64(1)  # or (m, 1), zero for a direction that has no penalty

    def coordinates(self, lam: Array) -> Array:
        """The ridge solution in `basis`."""
        lam = namespace(self.y).where(lam < self.least_lam, np.nan, lam)
        return divide(self.values, self.values**2 + lam * self.penalised) * self.y

    def coef(self, lam: Array) -> Array:
        return times(self.basis, self.coordinates(lam))

    def solve(self, right: Array, lam: Array) -> Array:
        """`(XᵀX + λI)⁻¹ right`, within the span of the rows."""
        denominators = (self.values**2 + lam * self.penalised) * (self.values > 0)
        return self.basis @ divide(self.basis.T @ right, denominators)


def times(matrix: Array, stack: Array) -> Array:
    """`matrix @ stack` as one large product, where NumPy would make many small ones."""
    xp = namespace(matrix)
    return matrix @ stack if stack.ndim == 2 else xp.tensordot(matrix, stack, (1, 1)).swapaxes(0, 1)


def factorise_rows(rows: Rows) -> SVD:
    """The SVD of recentred rows."""
    if rows.wide:
        return factorise(as_root(rows), rows.precise)
    moments = measure(rows)
    attempt = _of_moments(moments, precise=rows.precise)
    return otherwise(attempt, lambda: by_pivoted_qr(from_moments(rows, moments)))


def factorise(root: Root, precise: bool) -> SVD:
    if not len(root.X):  # one row, and an intercept that fits it
        return SVD(root.X.T, root.y[:, :1], root.y, root.centre, root.error)
    return otherwise(_of_root(root, precise=precise), lambda: by_pivoted_qr(root))


@dispatched
def _of_moments(moments: Moments, *, precise: bool) -> tuple[SVD, Array]:
    centre, gram, cross, _, sizes = moments
    basis, values, condition, good = _eigen(gram, sizes, centre.rounding(len(gram)), precise)
    return SVD(basis, values, basis.T @ cross / values, centre, EPS * condition), good


@dispatched
def _of_root(root: Root, *, precise: bool) -> tuple[SVD, Array]:
    xp, X, (m, d) = namespace(root.X), root.X, root.X.shape
    gram = X.T @ X if m == d else X @ X.T
    rounding = root.centre.rounding(d)
    vectors, values, condition, good = _eigen(gram, gram.diagonal(), rounding, precise)
    if m == d:
        basis, y = vectors, vectors.T @ (X.T @ root.y) / values
    else:
        basis, y = X.T @ (vectors / values.T), vectors.T @ root.y
    return SVD(basis, values, y, root.centre, xp.maximum(root.error, EPS * condition)), good


def _eigen(gram: Array, sizes: Array, rounding: Array, precise: bool) -> tuple[Array, ...]:
    """Singular vectors and values from a Gram matrix, its condition number, and if they will do."""
    xp = namespace(gram)
    powers, vectors = xp.linalg.eigh(or_zero(gram))
    condition = abs(xp.maximum(powers[-1], sizes.max()) / powers[0])
    good = easy(condition, precise) & (powers[0] > 100 * rounding.max() ** 2 + SMALLEST)
    return xp.array(vectors[:, ::-1]), xp.sqrt(abs(powers[::-1, None])), condition, good


@dispatched
def by_pivoted_qr(root: Root) -> SVD:
    """Finds the rank, and keeps its digits, whatever the units of the columns."""
    xp, powers = namespace(root.X), squares(root.X)
    sound = xp.isfinite(powers).all()
    usable = sound & (powers > SMALLEST)
    X, lengths = xp.where(usable, root.X, 0), xp.where(usable, xp.sqrt(powers), 0)
    # Columns too faint to square are left out, which only a vanishing λ would notice.
    least_lam = xp.where((root.X.any(0) & ~usable).any(), SMALLEST / EPS**2, 0.0)
    space, kept, condition = _row_space(X, lengths, root.centre.rounding(X.shape[1]))
    rotation, triangle, order = backend.pivoted_qr(X @ space * kept)
    right, values, left = backend.graded_svd(triangle.T)
    basis, y = space[:, order] @ right, left @ (rotation.T @ root.y)
    error = xp.maximum(root.error, EPS * condition)
    basis = xp.where(sound, basis, xp.nan)
    return SVD(basis, (values * kept)[:, None], y, root.centre, error, least_lam)


def _row_space(X: Array, lengths: Array, rounding: Array) -> tuple[Array, Array, Array]:
    """Orthonormal columns, a mask of those that span X's rows, and X's scaled condition number."""
    xp, m = namespace(X), len(X)
    noise = xp.where(lengths > 0, RANK_CUT * lengths + rounding, 1)
    # Pivots lean a little towards long columns: expressing the short by the long loses less.
    depth = xp.where(lengths > 0, xp.log10(lengths.max() / lengths), 0)
    lean = 10 ** (-depth * 3 / xp.maximum(depth.max(), 3))
    _, triangle, order = backend.pivoted_qr(X / noise * lean)
    triangle = triangle / lean[order]  # in units where each column's noise has length 1
    kept = xp.cumprod(abs(triangle.diagonal()) > 1) > 0
    inverse = backend.solve_upper(xp.where(kept, triangle[:, :m], xp.eye(m)), xp.eye(m))
    kept &= xp.cumprod(squares(inverse) < 1) > 0
    inverse = xp.where(kept, inverse, 0)
    # Each column as a mix of the kept ones. Noise in a short column's share would swamp the
    # shortest solution once the units are put back, so it is set to zero.
    mix = inverse @ triangle
    blur = 0.1 * xp.sqrt(squares(inverse.T)[:, None] * (1 + squares(mix)))
    mix = xp.where(abs(mix) > blur, mix, 0) * noise[order] / noise[order[:m], None]
    is_pivot = xp.arange(X.shape[1]) < kept.sum()
    mix = xp.where(is_pivot | ~kept[:, None], xp.eye(*X.shape), mix)
    space = xp.linalg.qr(mix.T)[0][xp.argsort(order)]
    return space, kept, xp.sqrt(squares(inverse).max() * m) / RANK_CUT
