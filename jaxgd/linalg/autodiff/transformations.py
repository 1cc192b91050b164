"""Carries the solvers through `jit`, `vmap` and derivatives of any order.

JAX's transformations never look inside a solver, where they would lose float64 if the global flag
is off.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from jaxgd.core.backend import Array, is_traced
from jaxgd.linalg.autodiff.derivatives import Factors, differentiable
from jaxgd.linalg.data.placement import can_solve, library_settings, resharded, row_axes, solve_now
from jaxgd.linalg.data.problems import Regression
from jaxgd.linalg.data.rows import Rows
from jaxgd.linalg.factorisations.svd import SVD

_NAMES = ("X", "y", "weights", "lam")


class RidgeSolver(NamedTuple):
    answer: Callable[[Rows, Array], Any]
    answer_and_svd: Callable[[Rows, Array], tuple[Any, SVD]]
    is_path: bool

    def answer_and_factors(self, rows: Rows, lam: Array) -> tuple[Any, Factors]:
        answer, svd = self.answer_and_svd(rows, lam)
        return answer, Factors(svd.basis, svd.values, svd.centre.origin + svd.centre.offset)


def run(solver: RidgeSolver, problem: Regression, lam: Array, dtype: Any, arrange: Callable) -> Any:
    """`arrange` of the solver's outputs, whether or not the arguments are being traced."""
    given = dict(zip(_NAMES, (*problem[:3], lam), strict=True))
    traced = {name: value for name, value in given.items() if isinstance(value, Tracer)}
    if not traced:
        return solve_now(solver.answer, problem, lam, dtype, arrange)
    intercept, axes = problem.intercept, row_axes(problem.X)

    def opaque(function: Callable, traced: dict[str, Array]) -> Any:
        X, y, weights, lam = (given | traced).values()
        if not is_traced(traced):
            now = problem._replace(X=X, y=y, weights=weights)
            return solve_now(function, now, lam, dtype, lambda *outputs: outputs)
        compiled = functools.partial(_compiled, function, intercept, axes, dtype)
        packed = jax.tree.map(_packed, (X, y, weights, lam))
        if can_solve(jax.default_backend()):
            return _sealed(compiled)(*packed)
        shapes = jax.eval_shape(_sealed(compiled), *packed)
        on_host = functools.partial(
            _on_host, function, problem._replace(X=None, y=None, weights=None), shapes
        )
        return jax.pure_callback(on_host, shapes, *packed, vmap_method="sequential")

    @jax.custom_jvp
    def answer(traced: dict[str, Array]) -> Any:
        return opaque(solver.answer, traced)

    @functools.partial(answer.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        (traced,), (changes,) = primals, tangents
        changes = {name: t for name, t in changes.items() if not isinstance(t, SymbolicZero)}
        value, factors = opaque(solver.answer_and_factors, jax.lax.stop_gradient(traced))

        def smooth(moving: dict[str, Array]) -> Any:
            X, y, weights, lam = (given | traced | moving).values()
            rows = Rows(X, y, weights, intercept=intercept, axes=axes)
            outputs = differentiable(rows, lam, factors, solver.is_path)
            return jax.tree.map(lambda array: array.astype(dtype), outputs)

        rough, change = jax.jvp(smooth, ({name: traced[name] for name in changes},), (changes,))
        # The solver's value, with the smooth version's derivatives for any outer differentiation.
        return jax.tree.map(lambda v, r: v + (r - jax.lax.stop_gradient(r)), value, rough), change

    return arrange(*answer(traced))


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


def _on_host(function: Callable, problem: Regression, shapes: Any, *packed: Any) -> Any:
    """As compiled code does, it gives NaN for what makes no sense."""

    def array(value: Any) -> np.ndarray:
        if isinstance(value, _Bits):
            return np.ascontiguousarray(value.words).view(np.float64)[..., 0]
        return np.asarray(value)

    arrays: Any = (value if value is None else array(value) for value in packed)
    X, y, weights, lam = arrays
    outputs = jax.tree.map(lambda like: np.full(like.shape, np.nan), shapes)
    with contextlib.suppress(ValueError):
        if np.all(lam >= 0) and (weights is None or (weights.min() >= 0 and weights.any())):
            now = problem._replace(X=X, y=y, weights=weights)
            outputs = solve_now(function, now, lam, None, lambda *outputs: outputs)
    return jax.tree.map(lambda found, like: np.asarray(found, like.dtype), outputs, shapes)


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
    rows = Rows(X, y, weights, intercept=intercept, axes=axes, precise=dtype == np.float64)
    outputs = function(resharded(rows), lam.astype(np.float64))
    # Nothing can raise here, so a penalty or weight that makes no sense gives NaN.
    valid = ((lam >= 0) & (lam < np.inf)).all()
    if weights is not None:
        valid &= (weights >= 0).all() & weights.any()
    return jax.tree.map(lambda array: jnp.where(valid, array, np.nan).astype(dtype), outputs)
