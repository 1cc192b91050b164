"""Estimates the way to the nearest minimum from the curvature: dense if small, else matrix-free.

Both models scale the Hessian to rows of unit size, so that no choice of units hides a direction.
A parameter whose row is zero, or only rounding error, has no such scale. It is *idle*, and is
left out of the model.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.analytic.curvature import Operator
from jaxgd.core.vectors import map_rows, norm, random_like

DENSE_UP_TO = 64
_FLAT = 10  # curvature under this many rounding units of the largest is none
_MOST_ITERATIONS, _HOPELESS_AFTER = 500, 20


class Accuracy(NamedTuple):
    """What a solve has to resolve, in scaled units."""

    noise: Any  # the rounding error of the gradient
    finest: Any  # the shortest step that matters
    longest: Any  # a step beyond this need not be finished


class Rows(NamedTuple):
    """For each parameter, what its row of the Hessian is like."""

    scale: jax.Array  # one, where it is idle
    empty: jax.Array
    cancelled: jax.Array  # its terms cancel, as those of a bias before a normalisation do

    @property
    def idle(self) -> jax.Array:
        return self.empty | self.cancelled

    def scaled(self, v: jax.Array) -> jax.Array:
        """A change of the parameters, in units of the curvature."""
        return jnp.where(self.idle, 0, v * self.scale)

    def unscaled(self, v: jax.Array) -> jax.Array:
        """The reverse of `scaled`, which is also what scales a gradient."""
        return jnp.where(self.idle, 0, v / self.scale)


class Dense(NamedTuple):
    rows: Rows
    values: jax.Array
    vectors: jax.Array
    eps: float
    spurious: Any = 0.0  # eigenvalues up to this size have been shown to mean nothing

    @property
    def top(self) -> jax.Array:
        return self.values[-1]

    @property
    def is_flat(self) -> jax.Array:
        """A mask over the eigenvectors. Each idle parameter has one."""
        return abs(self.values) <= jnp.maximum(_FLAT * self.eps * self.top, self.spurious)

    def trial(self, i: Any, offset: jax.Array, noise: jax.Array) -> jax.Array:
        """The shortest step along eigenvector `i` that can test its eigenvalue.

        A point that is `offset` from the floor of a curved valley, in the Hessian's norm, shows
        a curvature along the valley that the floor does not have.
        """
        value = abs(self.values[i])
        length = 4 * jnp.maximum(offset / jnp.sqrt(value), noise / value)
        return self.rows.unscaled(jnp.where(self.is_flat[i], 0, length) * self.vectors[:, i])

    def is_spurious(self, i: Any, trial: jax.Array, gradient_change: Any, rise: Any) -> jax.Array:
        """Whether the slope, or the cost's `rise` beyond doubt, contradicts the eigenvalue."""
        length = norm(self.rows.scaled(trial))
        foretold = self.values[i] * length
        found = self.rows.unscaled(gradient_change) @ self.vectors[:, i]
        holds = (abs(found - foretold) <= foretold / 2) & (rise <= 4 * foretold * length)
        return trial.any() & ~holds

    def may_be_flat(self) -> jax.Array:
        return self.is_flat.any()

    def times(self, v: jax.Array) -> jax.Array:
        return self.vectors @ (self.values * (v @ self.vectors))

    def solve(self, slope: jax.Array, accuracy: Accuracy) -> tuple[jax.Array, jax.Array]:
        """The Newton step for a scaled gradient, and whether a flat direction has a slope."""
        cut = _FLAT * self.eps * self.top
        along, flat = slope @ self.vectors, self.is_flat
        real = ~flat | (abs(along) > accuracy.noise + _FLAT * self.eps * norm(slope))
        step = jnp.where(real, along / jnp.maximum(abs(self.values), cut), 0)
        return self.vectors @ step, jnp.any(flat & real)

    def flat_part(self, v: jax.Array) -> jax.Array:
        return self.vectors @ jnp.where(self.is_flat, v @ self.vectors, 0)

    def curves_up(self, tol: Any) -> jax.Array:
        return self.values[0] >= -jnp.maximum(tol, _FLAT * self.eps) * self.top


class Krylov(NamedTuple):
    rows: Rows
    times: Operator
    top: jax.Array
    eps: float

    def may_be_flat(self) -> jax.Array:
        return self.rows.idle.any() | self.flat_part(random_like(self.rows.scale, 0)).any()

    def solve(self, slope: jax.Array, accuracy: Accuracy) -> tuple[jax.Array, jax.Array]:
        cut, size = _FLAT * self.eps * self.top, norm(slope)
        # What is left can hide no step that matters, or it is rounding.
        enough = jnp.maximum(cut * accuracy.finest, jnp.minimum(accuracy.noise, size / 100))
        enough = jnp.maximum(enough, self.eps * size)
        step, finished, _ = _conjugate_gradients(self.times, cut, slope, enough, accuracy.longest)
        length = norm(step)
        sloped = ((step / length) @ slope < 4 * cut * length) & (cut * length > accuracy.noise)
        return step * jnp.where(finished, 1, 10), sloped  # a margin, if it was still growing

    def flat_part(self, v: jax.Array) -> jax.Array:
        cut = _FLAT * self.eps * self.top
        rest = v - _conjugate_gradients(self.times, cut, self.times(v), cut * norm(v), jnp.inf)[0]
        return jnp.where(norm(rest) > self.eps**0.5 * norm(v), rest, 0)

    def curves_up(self, tol: Any) -> jax.Array:
        """A random vector has a part of about one along each eigenvector. Conjugate gradients
        cannot shrink that of a negative eigenvalue without meeting its curvature.
        """
        shift = jnp.maximum(tol, 10 * _FLAT * self.eps) * self.top
        probe = jnp.where(self.rows.idle, 0, random_like(self.rows.scale, 0))
        return _conjugate_gradients(self.times, shift, probe, 1e-3, jnp.inf)[2]


def _conjugate_gradients(
    operator: Operator, shift: Any, b: jax.Array, enough: Any, longest: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Solves `(operator + shift) x = b`. Says too if it finished, and met only upward curvature.

    Its iterates only grow, so it can give up on one that is past `longest`.
    """
    unit = jnp.where(b.any(), norm(b), 1)

    def unfinished(state: Any) -> jax.Array:
        count, x, rest, _, upward = state
        hopeless = (count >= _HOPELESS_AFTER) & (norm(x) * unit > longest)
        return (count < _MOST_ITERATIONS) & (norm(rest) * unit > enough) & upward & ~hopeless

    def extend(state: Any) -> Any:
        count, x, rest, direction, _ = state
        pushed = operator(direction) + shift * direction
        length = (rest @ rest) / (direction @ pushed)
        left = rest - length * pushed
        turned = left + (left @ left) / (rest @ rest) * direction
        return count + 1, x + abs(length) * direction, left, turned, length > 0

    first = 0, jnp.zeros_like(b), b / unit, b / unit, True
    count, x, _, _, upward = lax.while_loop(unfinished, extend, first)
    return x * unit, count < _MOST_ITERATIONS, upward


Model = Dense | Krylov


def model(hessian: Operator, w: jax.Array, eps: float, coarsest: float, values_each: int) -> Model:
    """The curvature at `w`.

    `eps` is the rounding unit of the algebra, and `coarsest` that of any part of the cost.
    `values_each` is the memory that one Hessian-vector product takes.
    """
    if w.size > DENSE_UP_TO:
        scale, empty = _equilibrate(hessian, w)
        rows = _rows(hessian, scale, empty, empty, coarsest)

        def times(v: jax.Array) -> jax.Array:
            return rows.unscaled(hessian(rows.unscaled(v)))

        return Krylov(rows, times, _largest(times, w), eps)
    matrix = map_rows(hessian, jnp.eye(w.size, dtype=w.dtype), values_each)
    own = jnp.sqrt(abs(jnp.diag(matrix)))
    # A row with nothing on the diagonal is a saddle's, or rounding error.
    borrowed = jnp.max(abs(matrix) / jnp.where(own > 0, own, 1)[:, None], 0)
    scale = jnp.where(own > 0, own, borrowed)
    rows = _rows(hessian, jnp.where(scale > 0, scale, 1), scale == 0, own == 0, coarsest)
    scaled = jax.vmap(rows.unscaled)(jax.vmap(rows.unscaled)(matrix).T)
    values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(scaled).all(), scaled, 0))
    return Dense(rows, values, vectors, eps)


def _rows(hessian: Operator, scale: jax.Array, empty: jax.Array, still: Any, eps: float) -> Rows:
    """A product is linear in its vector, and its rounding error is not. `still` do not move."""
    v = jnp.where(still, 0, random_like(scale, 1) / scale)
    products = lax.map(lambda c: hessian(c * v) / c / scale, jnp.array([1, 0.7, 1.3], v.dtype))
    cancelled = jnp.ptp(products, axis=0) > max(0.03, 30 * eps)
    return Rows(jnp.where(cancelled, 1, scale), empty, cancelled)


def _equilibrate(hessian: Operator, w: jax.Array, rounds: int = 6, probes: int = 3) -> Any:
    """Scales that give the Hessian rows of about unit length, and a mask of the empty rows."""

    def rescale(carry: Any, numbers: jax.Array) -> Any:
        def add(total: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
            return total + abs(hessian(random_like(w, number) / scale) / scale) / probes, None

        scale, empty = carry
        rows, _ = lax.scan(add, jnp.zeros_like(w), numbers)
        return (jnp.where(rows > 0, scale * jnp.sqrt(rows), scale), empty & (rows == 0)), None

    first = jnp.ones_like(w), jnp.ones(w.shape, bool)
    return lax.scan(rescale, first, 3 + jnp.arange(rounds * probes).reshape(rounds, probes))[0]


def _largest(operator: Operator, like: jax.Array, iterations: int = 6) -> jax.Array:
    """The size of the largest eigenvalue, roughly, by the power method."""

    def step(_: Any, v: jax.Array) -> jax.Array:
        return operator(v / jnp.where(v.any(), norm(v), 1))

    return norm(lax.fori_loop(0, iterations, step, random_like(like, 2)))
