"""The curvature of any cost, from Hessian-vector products."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxgd.core.backend import Array, Operator, namespace, or_zero
from jaxgd.core.precision import lenient
from jaxgd.core.vectors import norm, random_like

_LANCZOS_STEPS = 60


def hessian_operator(gradient: Operator, w: jax.Array) -> Operator:
    """`v ↦ H v` at `w`. Where JAX has no second derivative, differences of gradients give it."""
    try:
        # Reverse mode, unlike forward mode, goes through a custom_vjp. H is symmetric.
        _, pull_back = jax.vjp(gradient, w)
        jax.eval_shape(pull_back, w)
    except (ValueError, TypeError, NotImplementedError):
        return lambda v: sequential_vmap(lambda w, v: _difference(gradient, w, v))(w, v)
    return lambda v: pull_back(v)[0]


def _difference(gradient: Operator, w: jax.Array, v: jax.Array) -> jax.Array:
    largest = jnp.max(jnp.abs(w))
    reach = jnp.max(jnp.abs(v) / jnp.where(largest > 0, jnp.abs(w) + 1e-3 * largest, 1))
    h = jnp.finfo(w.dtype).eps ** (1 / 3) / jnp.where(reach > 0, reach, 1)
    return (gradient(w + h * v) - gradient(w - h * v)) / (2 * h)


def is_repeatable(curvatures: Array, again: Array, top: Array, eps: float) -> Array:
    """Which curvatures along eigenvectors are not rounding error, given a second measurement.

    Products with unit vectors blur a small eigenvalue by eps·κ; with eigenvectors, by eps·√κ.
    A product is linear in its vector and its rounding error is not, so `again` is from a multiple.
    """
    return (abs(curvatures - again) < 0.03 * abs(curvatures)) & (abs(curvatures) > eps**1.5 * top)


def extreme_eigenvalues(operator: Operator, like: jax.Array) -> tuple[Array, Array]:
    """The lowest and the highest, in constant memory."""
    return ritz_extremes(lanczos(operator, like))


@lenient()
def ritz_extremes(bands: Array) -> tuple[Array, Array]:
    """Of the tridiagonal matrix from `lanczos`."""
    xp, (diagonal, coupling) = namespace(bands), or_zero(bands)
    eigenvalues = xp.linalg.eigvalsh(
        xp.diag(diagonal) + xp.diag(coupling[1:], 1) + xp.diag(coupling[1:], -1)
    )
    eigenvalues = xp.where(xp.isfinite(bands).all(), eigenvalues, xp.nan)
    return eigenvalues[0], eigenvalues[-1]


@lenient()
def lanczos(operator: Operator, like: jax.Array, most: Any = None) -> jax.Array:
    """The diagonal and the couplings of a tridiagonal matrix, whose extreme eigenvalues are near.

    With `most`, which may be traced, it takes no more products than that. Both bounds are then
    looser, and zero lies between them.
    """

    def extend(i: Any, carry: Any) -> Any:
        # `rest` is normalised only after it has been carried over. It can be mere rounding, and
        # a compiler that computed it twice, for its length and its direction, would get two.
        rest, previous, diagonal, couplings = carry
        coupling = norm(rest)
        q = jnp.where(coupling > 0, rest / coupling, previous)
        rest = operator(q) - coupling * previous
        own = q @ rest
        return rest - own * q, q, diagonal.at[i].set(own), couplings.at[i].set(coupling)

    length = min(2 * like.size, _LANCZOS_STEPS)
    empty = jnp.zeros(length, like.dtype)
    first = random_like(like, 0), jnp.zeros_like(like), empty, empty
    count = length if most is None else jnp.minimum(most, length)
    return jnp.stack(lax.fori_loop(0, count, extend, first)[2:])
