"""Newton steps against the data, which win back the digits that a factorisation lost."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxgd.core.backend import Array, namespace, while_loop
from jaxgd.linalg.backend import EPS, divide, squares
from jaxgd.linalg.data.rows import Rows
from jaxgd.linalg.moments import Centre

_MOST_STEPS = 6
_MATRIX_BITS, _VECTOR_BITS = 32, 20  # together one fewer than a float64 holds

# From coef and the intercept at the origin, to the sums of weighted residuals times X and times 1.
Correlate = Callable[[Array, Array], tuple[Array, Array]]


class Estimate(NamedTuple):
    coef: Array  # (d, k)
    level: Array  # (k,): the intercept, for rows read from their origin
    error: Array  # relative

    @classmethod
    def of(cls, coef: Array, centre: Centre, error: Array) -> "Estimate":
        d = len(coef)
        return cls(coef, centre.offset[d:] - centre.offset[:d] @ coef, error)

    def intercept(self, centre: Centre) -> Array:
        d = len(self.coef)
        return centre.origin[d:] - centre.origin[:d] @ self.coef + self.level

    def imbalance(self, rows: Rows, centre: Centre, scale: Array) -> Array:
        """How much larger the smallest parameter's relative error is than the largest one's."""
        terms = abs(self.coef * scale)
        largest, smallest = terms.max(0), terms.min(0)
        if rows.intercept:
            smallest = rows.xp.minimum(smallest, abs(self.intercept(centre)) * centre.weight**0.5)
        return (largest / (smallest + 1e-8 * largest + 1e-300)).max()


def refine(
    rows: Rows,
    centre: Centre,
    lam: Array,
    start: Estimate,
    solve: Callable[[Array], Array],
    scale: Array,
    *,
    rate: Array | None,
    tolerance: float,
    penalty: Array | None = None,
) -> Estimate:
    """Steps until the error is within `tolerance`, which at `EPS` takes extended precision.

    `solve` approximates `(XᵀX + λI)⁻¹`, and shrinks an error by `rate`: None if that has to be
    observed. Errors are measured with each coefficient multiplied by its `scale`. `penalty` is a
    matrix, or the diagonal of one, in the place of `I`.
    """
    xp, exact, offset = rows.xp, tolerance <= EPS, centre.offset[: rows.d]
    correlate = _exactly(rows) if exact else functools.partial(_plainly, rows)

    def step(state: Any) -> Any:
        (coef, level, _), before, count = state
        along_x, along_one = correlate(coef, level)
        change = solve(along_x - lam * penalty_times(penalty, coef) - offset[:, None] * along_one)
        if rows.intercept:
            level = level + along_one / centre.weight - offset @ change
        coef = coef + change
        size = xp.sqrt(divide(squares(change * scale), squares(coef * scale)).max())
        error = size * (xp.where(count > 0, 2 * divide(size, before), 1) if rate is None else rate)
        if exact:
            error *= Estimate(coef, level, error).imbalance(rows, centre, scale)
        return Estimate(coef, level, error), size, count + 1

    def go_on(state: Any) -> Array:
        return (state[0].error > tolerance) & (state[2] < _MOST_STEPS)

    return while_loop(go_on, step, (start, start.error, 0))[0]


def penalty_times(penalty: Array | None, coef: Array) -> Array:
    """A matrix's product keeps its digits, although differences of smooth coefficients cancel."""
    if penalty is None or penalty.ndim == 1:
        return coef if penalty is None else penalty[:, None] * coef
    xp, d = namespace(penalty, coef), len(coef)
    units = _power_of_two_above(xp.sqrt(penalty.diagonal()))[:, None]  # no entry is then above one
    low, whole = penalty / units / units.T * 2.0**_MATRIX_BITS, coef * units
    high = xp.rint(low)
    first, second, rest = (
        high @ part for part in _slices(whole, xp.sqrt(squares(whole)), d, d**0.5)
    )
    return (first + second + (rest + (low - high) @ whole)) * (units / 2**_MATRIX_BITS)


def _plainly(rows: Rows, coef: Array, level: Array) -> tuple[Array, Array]:
    def term(X: Array, y: Array, weights: Array | None) -> Any:
        residual = _weigh(y - level - X @ coef, weights)
        return (residual.T @ X).T, residual.sum(0)

    return rows.sum(term, sparse=True)


def _exactly(rows: Rows) -> Correlate:
    """Some 30 bits beyond float64, in both the residual and its product with X.

    Both factors of a product are cut into slices on fixed grids, so coarse that every sum of
    their products is exact: in any order, with or without fused multiply-add (Ozaki's scheme).
    """
    xp = rows.xp

    def with_ones(X: Array) -> Array:
        return xp.concatenate([X, xp.ones_like(X[:, :1])], axis=1)

    def sizes(X: Array, y: Array, weights: Array | None) -> Any:
        return squares(with_ones(X)), squares(_weigh(y, weights)), xp.asarray(float(len(X)))

    x_squares, y_squares, n = rows.sum(sizes)
    units = _power_of_two_above(xp.sqrt(x_squares))

    def correlate(coef: Array, level: Array) -> tuple[Array, Array]:
        whole = xp.concatenate([coef, level[None]]) * units[:, None]
        reach = len(whole) ** 0.5  # the length of a row of X, in its units, at most
        coef_slices = _slices(whole, xp.sqrt(squares(whole)), len(whole), reach)

        def term(X: Array, y: Array, weights: Array | None) -> Any:
            low = with_ones(X)
            low *= 2.0**_MATRIX_BITS / units
            high = xp.rint(low)
            low -= high
            first, second, rest = (high @ part for part in coef_slices / 2**_MATRIX_BITS)
            residual, lost = _two_sum(y, -first)
            residual, lost_too = _two_sum(residual, -second)
            tail = lost + lost_too - rest - low @ (whole / 2**_MATRIX_BITS)
            residual, tail = (_weigh(part, weights) for part in _two_sum(residual, tail))
            first, second, rest = _slices(residual, 2 * xp.sqrt(y_squares), n, 1)
            return first.T @ high, second.T @ high, (rest + tail).T @ high + residual.T @ low

        first, second, rest = rows.sum(term)
        total = ((first + second + rest) * (units / 2**_MATRIX_BITS)).T
        return total[:-1], total[-1]

    return correlate


def _slices(columns: Array, length: Array, count: Any, reach: float) -> Array:
    """Two slices on grids, and the rest, of columns of `count` entries and at most `length`."""
    xp, slices = namespace(columns), []
    for _ in range(2):
        grid = _power_of_two_above(length * reach) / 2**_VECTOR_BITS
        slices.append(xp.rint(columns / grid) * grid)
        columns, length = columns - slices[-1], grid * count**0.5 / 2
    return xp.stack([*slices, columns])


def _power_of_two_above(x: Array) -> Array:
    x = x + (x == 0)
    return x / namespace(x).frexp(x)[0]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _weigh(values: Array, weights: Array | None) -> Array:
    return values if weights is None else weights * values
