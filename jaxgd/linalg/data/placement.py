"""Decides where a problem is solved and in what type the answer returns."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context

from jaxgd.core.arrays import is_table
from jaxgd.core.backend import Array, is_traced
from jaxgd.core.precision import lenient
from jaxgd.linalg.backend import stop_unless_finite
from jaxgd.linalg.data.problems import Regression, check_size
from jaxgd.linalg.data.rows import Rows, beside, by_rows


def answer_dtype(problem: Regression, *penalties: Any) -> Any:
    """The promoted floating dtype, or None for NumPy's float64.

    X decides, because a float32 model is of no use on float64 rows such as timestamps.
    """
    arguments = [problem.X, problem.y, problem.weights, *penalties]
    if not (isinstance(problem.X, jax.Array) or is_traced(arguments)):
        return None
    typed = [a for a in arguments if hasattr(a, "dtype") and not is_table(a)]
    typed = [a if isinstance(a, jax.Array) else np.empty(0, a.dtype) for a in typed]
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.result_type(*typed, float))


def row_axes(X: Array) -> tuple[str, ...]:
    """The mesh axes over which the rows of X are split."""
    sharding = jax.typeof(X).sharding if isinstance(X, jax.Array) else None
    if sharding is None or sharding.mesh.empty or sharding.mesh.manual_axes:
        return ()
    if isinstance(X, Tracer) and sharding.mesh.auto_axes:
        # The compiler has not yet placed X. Splitting it as far as it goes never gathers it.
        axes = ()
        for axis in sharding.mesh.axis_names:
            if len(X) % math.prod(sharding.mesh.shape[a] for a in (*axes, axis)) == 0:
                axes += (axis,)
    else:
        placement: Any = sharding if isinstance(X, Tracer) else X.sharding
        spec = placement.spec
        axes = (spec[0] if len(spec) else None) or ()
        axes = (axes,) if isinstance(axes, str) else tuple(axes)
    axes = tuple(axis for axis in axes if sharding.mesh.shape[axis] > 1)
    if axes:
        check_size(X.shape[1], f"X is sharded and has {X.shape[1]:,} columns", "their number")
    return axes


@contextlib.contextmanager
def placed(problem: Regression, dtype: Any) -> Iterator[Rows]:
    """The rows of concrete data, in a scope that computes in float64 and explains a NaN."""
    X, y, weights = problem[:3]
    axes, precise = (), dtype is None or dtype == np.float64
    with contextlib.ExitStack() as scope:
        scope.enter_context(np.errstate(all="ignore"))
        if dtype is not None or isinstance(y, jax.Array) or isinstance(weights, jax.Array):
            scope.enter_context(eval_context())
            scope.enter_context(library_settings())
        if _on_devices(X):
            axes = row_axes(X)
            X, y, weights = beside(X, (X, y, weights), axes)
        else:
            X, y, weights = jax.tree.map(_to_host, (X, y, weights))
        try:
            yield Rows(X, y, weights, intercept=problem.intercept, precise=precise, axes=axes)
        except FloatingPointError:
            raise problem.blame() from None


def resharded(rows: Rows) -> Rows:
    """Rows that are being compiled, split over their `axes` if the mesh is explicit."""
    mesh = jax.typeof(rows.X).sharding.mesh
    if not mesh.explicit_axes:
        return rows
    return jax.sharding.reshard(rows, jax.NamedSharding(mesh, by_rows(rows.axes)))


@contextlib.contextmanager
def library_settings() -> Iterator[None]:
    """Safe because no user code runs inside, and no float64 leaves unless the user has it on."""
    with jax.enable_x64(True), lenient():
        yield


def deliver(answer: Any, problem: Regression, dtype: Any) -> Any:
    """NumPy arrays as `answer_dtype` promised, on the data's devices. For use inside `placed`."""
    leaves, structure = jax.tree.flatten(answer)
    leaves = [np.asarray(leaf, dtype)[()] for leaf in leaves]
    for leaf in leaves:
        stop_unless_finite(leaf)
    if dtype is not None:
        like = next((a for a in problem[:3] if isinstance(a, jax.Array)), None)
        leaves = jax.device_put(leaves) if like is None else beside(like, leaves, ())
    return jax.tree.unflatten(structure, leaves)


def solve_now(solver: Any, problem: Regression, lam: Array, dtype: Any, arrange: Callable) -> Any:
    """`arrange` works on the host, where slicing a small array costs less than on a device."""
    with placed(problem, dtype) as rows:
        outputs = solver(rows, np.asarray(lam, np.float64))
        outputs = outputs if rows.xp is np else jax.device_get(outputs)
        return deliver(arrange(*outputs), problem, dtype)


def can_solve(platform: str) -> bool:
    """A TPU has no pivoted QR and Metal has no float64, so the host solves for them."""
    return platform in ("cpu", "gpu")


def _on_devices(X: Array) -> bool:
    """A JAX array on one CPU is in host memory, where NumPy is faster and compiles nothing."""
    if not isinstance(X, jax.Array):
        return False
    devices = X.sharding.device_set
    platform = next(iter(devices)).platform
    return can_solve(platform) and (len(devices) > 1 or platform != "cpu")


def _to_host(array: Array) -> Array:
    return np.asarray(array) if isinstance(array, jax.Array) else array
