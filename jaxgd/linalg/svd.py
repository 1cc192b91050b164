"""The singular value decomposition of a root, which serves every λ."""

from typing import NamedTuple

from jaxgd.linalg.backend import (
    EPS,
    Array,
    divide,
    graded_svd,
    namespace,
    or_zero,
    otherwise,
    pivoted_qr,
    solve_upper,
    squares,
    stop_unless_finite,
)
from jaxgd.linalg.moments import Centre
from jaxgd.linalg.roots import SMALLEST, Root, easy
from jaxgd.linalg.rows import stage

# A column that others explain to this share of its length is dependent. NIST's Filip has full
# rank at 1e-10, and the rounding in a root stays near 1e-15.
_RANK_CUT = 1e-13


class SVD(NamedTuple):
    """The centred, weighted X is `U diag(values) basisᵀ`.

    A `lam` below has shape (..., 1, 1), or (k,) for one λ to each target.
    """

    basis: Array  # (d, m), orthonormal
    values: Array  # (m, 1), falling, and exactly zero past the rank
    y: Array  # Uᵀy, (m, k)
    centre: Centre
    error: Array  # relative, of a solution in its weakest direction

    def coordinates(self, lam: Array) -> Array:
        """The ridge solution in `basis`."""
        return divide(self.values, self.values**2 + lam) * self.y

    def coef(self, lam: Array) -> Array:
        return times(self.basis, self.coordinates(lam))

    def solve(self, right: Array, lam: Array) -> Array:
        """`(XᵀX + λI)⁻¹ right`, within the span of the rows."""
        denominators = (self.values**2 + lam) * (self.values > 0)
        return self.basis @ divide(self.basis.T @ right, denominators)


def times(matrix: Array, stack: Array) -> Array:
    """`matrix @ stack` as one large product, where NumPy would make many small ones."""
    xp = namespace(matrix)
    return matrix @ stack if stack.ndim == 2 else xp.tensordot(matrix, stack, (1, 1)).swapaxes(0, 1)


def factorise(root: Root, precise: bool) -> SVD:
    if not len(root.X):  # one row, and an intercept that fits it
        return SVD(root.X.T, root.y[:, :1], root.y, root.centre, root.error)
    svd, good, lengths = _by_eigenvalues(root, precise=precise)
    stop_unless_finite(lengths)
    return otherwise((svd, good), lambda: carefully(root))


@stage
def _by_eigenvalues(root: Root, *, precise: bool) -> tuple[SVD, Array, Array]:
    xp, X, (m, d) = namespace(root.X), root.X, root.X.shape
    gram = X.T @ X if m == d else X @ X.T
    powers, vectors = xp.linalg.eigh(or_zero(gram))
    values, vectors = xp.sqrt(abs(powers[::-1, None])), xp.array(vectors[:, ::-1])
    if m == d:
        basis, y = vectors, vectors.T @ (X.T @ root.y) / values
    else:
        basis, y = X.T @ (vectors / values.T), vectors.T @ root.y
    condition = abs(powers[-1] / powers[0])
    floor = xp.maximum(100 * root.centre.rounding(d).max() ** 2, SMALLEST)
    good = easy(condition, precise) & (powers[0] > floor)
    svd = SVD(basis, values, y, root.centre, xp.maximum(root.error, EPS * condition))
    return svd, good, gram.diagonal()


@stage
def carefully(root: Root) -> SVD:
    """Finds the rank, and keeps its digits, whatever the units of the columns."""
    xp, X = namespace(root.X), or_zero(root.X)
    lengths = xp.sqrt(squares(X))
    sound = xp.isfinite(squares(root.X)).all() & ((lengths**2 > SMALLEST) | ~X.any(0)).all()
    X, lengths = xp.where(sound, X, 0), xp.where(sound, lengths, 0)
    space, kept, condition = _row_space(X, lengths, root.centre.rounding(X.shape[1]))
    rotation, triangle, order = pivoted_qr(X @ space * kept)
    right, values, left = graded_svd(triangle.T)
    basis, y = space[:, order] @ right, left @ (rotation.T @ root.y)
    error = xp.maximum(root.error, EPS * condition)
    return SVD(xp.where(sound, basis, xp.nan), (values * kept)[:, None], y, root.centre, error)


def _row_space(X: Array, lengths: Array, rounding: Array) -> tuple[Array, Array, Array]:
    """Orthonormal columns, a mask of those that span X's rows, and X's scaled condition number."""
    xp, m = namespace(X), len(X)
    noise = xp.where(lengths > 0, _RANK_CUT * lengths + rounding, 1)
    # Pivots lean a little towards long columns: expressing the short by the long loses less.
    depth = xp.where(lengths > 0, xp.log10(lengths.max() / lengths), 0)
    lean = 10 ** (-depth * 3 / xp.maximum(depth.max(), 3))
    _, triangle, order = pivoted_qr(X / noise * lean)
    triangle = triangle / lean[order]  # in units where each column's noise has length 1
    kept = xp.cumprod(abs(triangle.diagonal()) > 1) > 0
    inverse = solve_upper(xp.where(kept, triangle[:, :m], xp.eye(m)), xp.eye(m))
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
    return space, kept, xp.sqrt(squares(inverse).max() * m) / _RANK_CUT
