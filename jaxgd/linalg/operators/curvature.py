"""Local quadratic models and their Newton steps: dense if small, and otherwise matrix-free.

Both models scale the Hessian to rows of unit size, so that no choice of units hides a direction.
A parameter whose row is zero, or only rounding error, has no such scale. It is *idle*, and is
left out of the model.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import Array, Operator, map_each, namespace, or_zero, xp
from jaxgd.core.vectors import norm, random_like
from jaxgd.linalg.factorisations.spectrum import decompose
from jaxgd.linalg.operators.iterative import conjugate_gradients, equilibrate, largest_eigenvalue

DENSE_UP_TO = 64
_FLAT = 10  # curvature under this many rounding units of the largest is none


class Accuracy(NamedTuple):
    """What a solve has to resolve, in scaled units."""

    noise: Any  # the rounding error of the gradient
    finest: Any  # the shortest step that matters
    longest: Any  # a step beyond this need not be finished


class Scaling(NamedTuple):
    """For each parameter, what its row of the Hessian is like."""

    scale: Array  # one, where it is idle
    empty: Array
    cancelled: Array  # its terms cancel, as those of a bias before a normalisation do

    @property
    def idle(self) -> Array:
        return self.empty | self.cancelled

    def scaled(self, v: Array) -> Array:
        """A change of the parameters, in units of the curvature."""
        return xp.where(self.idle, 0, v * self.scale)

    def unscaled(self, v: Array) -> Array:
        """The reverse of `scaled`, which is also what scales a gradient."""
        return xp.where(self.idle, 0, v / self.scale)


class Dense(NamedTuple):
    units: Scaling
    values: Array
    vectors: Array
    eps: float
    spurious: Any = 0.0  # eigenvalues up to this size have been shown to mean nothing

    @property
    def top(self) -> Array:
        return self.values[-1]

    @property
    def is_flat(self) -> Array:
        """A mask over the eigenvectors. Each idle parameter has one."""
        return abs(self.values) <= xp.maximum(_FLAT * self.eps * self.top, self.spurious)

    def trial(self, i: Any, offset: Array, noise: Array) -> Array:
        """The shortest step along eigenvector `i` that can test its eigenvalue.

        A point that is `offset` from the floor of a curved valley, in the Hessian's norm, shows
        a curvature along the valley that the floor does not have.
        """
        value = abs(self.values[i])
        length = 4 * xp.maximum(offset / xp.sqrt(value), noise / value)
        return self.units.unscaled(xp.where(self.is_flat[i], 0, length) * self.vectors[:, i])

    def is_spurious(self, i: Any, trial: Array, gradient_change: Any, rise: Any) -> Array:
        """Whether the slope, or the cost's `rise` beyond doubt, contradicts the eigenvalue."""
        length = norm(self.units.scaled(trial))
        predicted = self.values[i] * length
        found = self.units.unscaled(gradient_change) @ self.vectors[:, i]
        holds = (abs(found - predicted) <= predicted / 2) & (rise <= 4 * predicted * length)
        return trial.any() & ~holds

    def may_be_flat(self) -> Array:
        return self.is_flat.any()

    def times(self, v: Array) -> Array:
        return self.vectors @ (self.values * (v @ self.vectors))

    def solve(self, slope: Array, accuracy: Accuracy) -> tuple[Array, Array]:
        """The Newton step for a scaled gradient, and whether a flat direction has a slope."""
        cut = _FLAT * self.eps * self.top
        along, flat = slope @ self.vectors, self.is_flat
        real = ~flat | (abs(along) > accuracy.noise + _FLAT * self.eps * norm(slope))
        step = xp.where(real, along / xp.maximum(abs(self.values), cut), 0)
        return self.vectors @ step, xp.any(flat & real)

    def flat_part(self, v: Array) -> Array:
        return self.vectors @ xp.where(self.is_flat, v @ self.vectors, 0)

    def curves_up(self, tol: Any) -> Array:
        return self.values[0] >= -xp.maximum(tol, _FLAT * self.eps) * self.top


class Krylov(NamedTuple):
    units: Scaling
    times: Operator
    top: Array
    eps: float

    def may_be_flat(self) -> Array:
        return self.units.idle.any() | self.flat_part(random_like(self.units.scale, 0)).any()

    def solve(self, slope: Array, accuracy: Accuracy) -> tuple[Array, Array]:
        cut, size = _FLAT * self.eps * self.top, norm(slope)
        # What is left can hide no step that matters, or it is rounding.
        enough = xp.maximum(cut * accuracy.finest, xp.minimum(accuracy.noise, size / 100))
        enough = xp.maximum(enough, self.eps * size)
        step, finished, _ = conjugate_gradients(self.times, cut, slope, enough, accuracy.longest)
        length = norm(step)
        sloped = ((step / length) @ slope < 4 * cut * length) & (cut * length > accuracy.noise)
        return xp.where(finished, step, 10 * step), sloped  # a margin, if it was still growing

    def flat_part(self, v: Array) -> Array:
        cut = _FLAT * self.eps * self.top
        rest = v - conjugate_gradients(self.times, cut, self.times(v), cut * norm(v), np.inf)[0]
        return xp.where(norm(rest) > self.eps**0.5 * norm(v), rest, 0)

    def curves_up(self, tol: Any) -> Array:
        """A random vector has a part of about one along each eigenvector. Conjugate gradients
        cannot shrink that of a negative eigenvalue without meeting its curvature.
        """
        shift = xp.maximum(tol, 10 * _FLAT * self.eps) * self.top
        probe = xp.where(self.units.idle, 0, random_like(self.units.scale, 0))
        return conjugate_gradients(self.times, shift, probe, 1e-3, np.inf)[2]


Model = Dense | Krylov


def model(hessian: Operator, w: Array, eps: float, coarsest: float) -> Model:
    """The curvature at `w`. `hessian` also takes a matrix, whose rows it multiplies.

    `eps` is the rounding unit of the algebra, and `coarsest` that of any part of the cost.
    """
    if w.size > DENSE_UP_TO:
        scale, empty = equilibrate(hessian, w)
        units = _scaling(lambda rows: map_each(hessian, rows), scale, empty, empty, coarsest)

        def times(v: Array) -> Array:
            return units.unscaled(hessian(units.unscaled(v)))

        return Krylov(units, times, largest_eigenvalue(times, w), eps)
    matrix = hessian(namespace(w).eye(w.size, dtype=w.dtype))
    own = xp.sqrt(abs(matrix.diagonal()))
    # A row with nothing on the diagonal is a saddle's, or rounding error.
    borrowed = (abs(matrix) / xp.where(own > 0, own, 1)[:, None]).max(0)
    scale = xp.where(own > 0, own, borrowed)
    units = _scaling(hessian, xp.where(scale > 0, scale, 1), scale == 0, own == 0, coarsest)
    scaled = or_zero(units.unscaled(units.unscaled(matrix).T))
    spectrum = decompose((scaled + scaled.T) / 2, 0.0)
    return Dense(units, spectrum.values, spectrum.vectors, eps)


def _scaling(hessian: Operator, scale: Array, empty: Array, still: Any, eps: float) -> Scaling:
    """A product is linear in its vector, and its rounding error is not. `still` do not move."""
    v = xp.where(still, 0, random_like(scale, 1) / scale)
    factors = namespace(v).array([[1], [0.7], [1.3]], v.dtype)
    products = hessian(factors * v[None]) / factors / scale[None]
    cancelled = xp.ptp(products, axis=0) > max(0.03, 30 * eps)
    return Scaling(xp.where(cancelled, 1, scale), empty, cancelled)
