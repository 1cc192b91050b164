"""Carries the solvers through `jit`, `vmap` and derivatives of any order.

JAX never looks inside a solver. It would lose float64 there when the global flag is off, and the
derivatives of eigenvectors are infinite where eigenvalues repeat. Derivatives come instead from
the normal equations, written in the fixed basis that makes them diagonal.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from jaxgd.linalg.backend import Array, divide
from jaxgd.linalg.placement import library_settings, row_axes, solve_now
from jaxgd.linalg.problems import Problem
from jaxgd.linalg.roots import weighted
from jaxgd.linalg.rows import Rows, by_rows, stage
from jaxgd.linalg.svd import SVD

_NAMES = ("X", "y", "weights", "lam")


class Solver(NamedTuple):
    answer: Callable[[Rows, Array], Any]
    answer_and_svd: Callable[[Rows, Array], tuple[Any, SVD]]
    is_path: bool


class _Frame(NamedTuple):
    """What derivatives need of an SVD."""

    basis: Array
    values: Array
    mean: Array


def run(solver: Solver, problem: Problem, lam: Array, intercept: bool, dtype: Any) -> Any:
    """The solver's answer, whether or not the arguments are being traced."""
    given = dict(zip(_NAMES, (*problem[:3], lam), strict=True))
    traced = {name: value for name, value in given.items() if isinstance(value, Tracer)}
    if not traced:
        return solve_now(solver.answer, problem, lam, intercept, dtype)
    if hasattr(problem.X, "toarray"):
        raise ValueError("A sparse X cannot go through jit, vmap or grad: pass X.toarray().")
    axes = row_axes(problem.X)

    def opaque(function: Callable, traced: dict[str, Array]) -> Any:
        X, y, weights, lam = (given | traced).values()
        if not any(isinstance(value, Tracer) for value in traced.values()):
            now = problem._replace(X=X, y=y, weights=weights)
            return solve_now(function, now, lam, intercept, dtype)
        compiled = functools.partial(_compiled, function, intercept, axes, dtype)
        return _sealed(compiled)(*jax.tree.map(_packed, (X, y, weights, lam)))

    @jax.custom_jvp
    def answer(traced: dict[str, Array]) -> Any:
        return opaque(solver.answer, traced)

    @functools.partial(answer.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        (traced,), (changes,) = primals, tangents
        changes = {name: t for name, t in changes.items() if not isinstance(t, SymbolicZero)}
        value, frame = opaque(_with_frame(solver), jax.lax.stop_gradient(traced))

        def smooth(moving: dict[str, Array]) -> Any:
            X, y, weights, lam = (given | traced | moving).values()
            outputs = _differentiable(X, y, weights, lam, frame, solver.is_path, intercept, axes)
            return jax.tree.map(lambda array: array.astype(dtype), outputs)

        rough, change = jax.jvp(smooth, ({name: traced[name] for name in changes},), (changes,))
        # The solver's value, with the smooth version's derivatives for any outer differentiation.
        return jax.tree.map(lambda v, r: v + (r - jax.lax.stop_gradient(r)), value, rough), change

    return answer(traced)


@functools.cache
def _with_frame(solver: Solver) -> Callable[[Rows, Array], Any]:
    def answer_and_frame(rows: Rows, lam: Array) -> Any:
        answer, svd = solver.answer_and_svd(rows, lam)
        return answer, _Frame(svd.basis, svd.values, svd.centre.origin + svd.centre.offset)

    return answer_and_frame


class _Bits(NamedTuple):
    """A NumPy float64 array as pairs of 32-bit words, which JAX will not round on the way in."""

    words: Array


def _packed(array: Array) -> Any:
    if isinstance(array, jax.Array) or array.dtype.itemsize < 8:
        return array
    return _Bits(np.array(array, np.float64, order="C")[..., None].view(np.uint32))


def _unpacked(value: Any) -> Array:
    is_packed = isinstance(value, _Bits)
    return jax.lax.bitcast_convert_type(value.words, np.float64) if is_packed else value


def _sealed(function: Callable) -> Callable:
    """`function` in the library's settings, which a later `vmap` would otherwise leave."""

    @jax.custom_batching.custom_vmap
    def sealed(*arguments: Any) -> Any:
        with library_settings():
            return function(*arguments)

    @sealed.def_vmap
    def _(size: int, batched: list[Any], *arguments: Any) -> Any:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        outputs = _sealed(jax.vmap(function, in_axes))(*arguments)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return sealed


@functools.partial(jax.jit, static_argnums=range(4))
def _compiled(
    function: Callable, intercept: bool, axes: tuple[str, ...], dtype: Any, *arguments: Any
) -> Any:
    X, y, weights, lam = map(_unpacked, arguments)
    rows = _traced_rows(X, y, weights, intercept=intercept, axes=axes, precise=dtype == np.float64)
    outputs = function(rows, lam.astype(np.float64))
    # Nothing can raise here, so a penalty or weight that makes no sense gives NaN.
    valid = ((lam >= 0) & (lam < np.inf)).all()
    if weights is not None:
        valid &= (weights >= 0).all() & weights.any()
    return jax.tree.map(lambda array: jnp.where(valid, array, np.nan).astype(dtype), outputs)


def _traced_rows(X: Array, y: Array, weights: Array | None, **static: Any) -> Rows:
    mesh = jax.typeof(X).sharding.mesh
    if mesh.explicit_axes:
        sharding = jax.NamedSharding(mesh, by_rows(static["axes"]))
        X, y, weights = jax.sharding.reshard((X, y, weights), sharding)
    return Rows(X, y, weights, **static)


def _differentiable(
    X: Array,
    y: Array,
    weights: Array | None,
    lam: Array,
    frame: _Frame,
    is_path: bool,
    intercept: bool,
    axes: tuple[str, ...],
) -> tuple[Array, ...]:
    """The solver's outputs again: to fewer digits, but as plain JAX in the user's precision."""
    d = X.shape[1]
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        X, x_shift = _near_zero(X, frame.mean[:d], intercept)
        y, y_shift = _near_zero(y, frame.mean[d:], intercept)
        weights = None if weights is None else jnp.asarray(weights, float)
        lam = jnp.asarray(lam, float).reshape((-1, 1, 1) if is_path else (1, 1, -1))
        rows = _traced_rows(X, y, weights, intercept=intercept, axes=axes)
        coef, level, freedom = _normal_equations(rows, frame, lam)
        level = level + y_shift - x_shift @ coef
    return (coef, level, freedom) if is_path else (coef[0], level[0])


def _near_zero(array: Array, mean: Array, intercept: bool) -> tuple[Array, Array]:
    """`array` as JAX floats, less a constant that comes off before any digits are lost."""
    if isinstance(array, np.ndarray):
        mean = array.mean(0, np.float64) * intercept
    elif array.dtype.kind == "i":
        mean = mean.astype(array.dtype)
    return jnp.asarray(array - mean, float), jnp.asarray(mean, float)


@stage
def _normal_equations(rows: Rows, frame: _Frame, lam: Array) -> tuple[Array, Array, Array]:
    d, basis, values = rows.d, frame.basis, frame.values
    data = jnp.concatenate([rows.X, rows.y], axis=1)
    weights = jnp.ones((rows.n, 1)) if rows.weights is None else rows.weights[:, None]
    sums, total = jax.lax.psum(((weights * data).sum(0), weights.sum()), rows.axes)
    mean = sums / total * rows.intercept

    def without_noise(Z: Array) -> Array:
        """A null direction's column is rounding, which a small λ would magnify."""
        return Z - jax.lax.stop_gradient(Z) * (values.T == 0)

    if rows.wide:
        X, y = jnp.split(weighted(data, weights, rows.intercept)[0], [d], axis=1)
        left = jnp.linalg.qr(jax.lax.stop_gradient(X) @ basis * (values.T > 0))[0]
        basis = without_noise(X.T @ left)
        gram, right = basis.T @ basis, left.T @ y
    else:
        X, y = jnp.split(data - mean, [d], axis=1)
        Z = without_noise(X @ basis)
        gram, right = jax.lax.psum(((weights * Z).T @ Z, (weights * Z).T @ y), rows.axes)
    diagonal = jax.lax.stop_gradient(values**2 + lam)
    coef = basis @ jax.lax.custom_linear_solve(
        lambda u: gram @ u + lam * u,
        jnp.broadcast_to(right, (len(lam), *right.shape)),
        lambda _, r: divide(r, diagonal),
        symmetric=True,
    )
    return coef, mean[d:] - mean[:d] @ coef, _degrees_of_freedom(gram, lam[:, :, 0])


def _degrees_of_freedom(gram: Array, lams: Array) -> Array:
    """The trace of `G (G + λI)⁻¹`, to second order in the entries off G's diagonal."""
    powers = gram.diagonal()
    inverse = divide(1, powers + lams)
    coupling = (gram - jnp.diag(powers)) ** 2
    return (powers * inverse - lams * inverse**2 * (inverse @ coupling)).sum(1)
