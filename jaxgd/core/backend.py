"""Lets one piece of code run in NumPy, with nothing to compile, or be traced by JAX.

Such code uses `xp` and the control flow here, and reaches users' functions through `compiled`.
Called under `jax.jit`, it is one program. Called on NumPy arrays, only those parts are compiled.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

Array = Any  # of NumPy or of JAX
Operator = Callable[[Array], Array]

SLOTS = "slots"  # the named axis over which a SIMD kernel runs its lanes

_HOST_TYPES = {np.ndarray, np.float32, np.float64, np.int32, np.int64, np.bool_, float, int, bool}


def _has_jax(values: Any) -> bool:
    for value in values:
        if type(value) not in _HOST_TYPES and (  # which is far quicker to ask
            _has_jax(value) if type(value) is list else isinstance(value, jax.Array)
        ):
            return True
    return False


def namespace(*arrays: Array) -> Any:
    return jnp if _has_jax(arrays) else np


class _Dispatcher:
    def __getattr__(self, name: str) -> Any:
        host, device = getattr(np, name), getattr(jnp, name)
        setattr(self, name, lambda *args, **kw: (device if _has_jax(args) else host)(*args, **kw))
        return getattr(self, name)


xp: Any = _Dispatcher()
"""`xp.f(*args)` is `jnp.f` if a positional argument is a JAX array, and otherwise `np.f`."""


def is_traced(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree)
    return any(type(leaf) not in _HOST_TYPES and isinstance(leaf, Tracer) for leaf in leaves)


def to_host[T](tree: T) -> T:
    """On a CPU, these are views. A tracer stays as it is."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, Tracer) else np.asarray(leaf), tree)


_compiler: contextvars.ContextVar[Any] = contextvars.ContextVar("compiler", default=None)


@contextlib.contextmanager
def compiling_with(compiler: Callable[..., Any] | None) -> Iterator[None]:
    """`compiled` first tries `compiler(function, *args)`, which gives None to decline."""
    token = _compiler.set(compiler)
    try:
        yield
    finally:
        _compiler.reset(token)


def compiled[Function: Callable[..., Any]](function: Function, static: int = 0) -> Function:
    """Part of the caller's trace, or else a program of its own that returns NumPy arrays.

    So many of its first arguments are `static`.
    """
    jitted = jax.jit(function, static_argnums=range(static))

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if is_traced(args):
            return function(*args)
        compiler = _compiler.get()
        result = compiler and compiler(bound(function, *args[:static]), *args[static:])
        return to_host(jitted(*args)) if result is None else result

    return call  # pyright: ignore[reportReturnType]


bound = functools.lru_cache(maxsize=256)(functools.partial)
"""`functools.partial`, but the same object each time, so that it compiles once."""


def operator(make: Callable[[Any], Operator], argument: Any) -> Operator:
    """`make(argument)`, with each product `compiled`. In a trace, the products share their work."""
    return make(argument) if is_traced(argument) else functools.partial(_product, make, argument)


_product = compiled(lambda make, argument, v: make(argument)(v), 1)


def cond[T](condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if isinstance(condition, jax.Array):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def while_loop[T](go_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    if _has_jax(jax.tree.leaves(state)):
        return lax.while_loop(go_on, step, state)
    while go_on(state):
        state = step(state)
    return state


def fori_loop[T](count: Any, step: Callable[[Any, T], T], state: T) -> T:
    if _has_jax(jax.tree.leaves((count, state))):
        return lax.fori_loop(0, count, step, state)
    return functools.reduce(lambda state, i: step(i, state), np.arange(count), state)


def map_each(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` on each entry of the leading axis, one after another."""
    leaves, structure = jax.tree.flatten(trees)
    if _has_jax(leaves):
        return lax.map(lambda entry: function(*entry), trees)
    results = [function(*structure.unflatten(entry)) for entry in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: np.array(parts), *results)


def select[T](condition: Array, new: T, old: T) -> T:
    """Between two pytrees of the same shapes. A mask goes with the leading axes of their leaves."""
    if isinstance(condition, np.ndarray | np.bool_) and condition.all() == condition.any():
        return new if condition.all() else old

    def choose(a: Array, b: Array) -> Array:
        if a is b:
            return a
        extra = np.ndim(condition) and np.ndim(b) - np.ndim(condition)
        return xp.where(condition.reshape(-1, *[1] * extra) if extra else condition, a, b)

    return jax.tree.map(choose, new, old)


def across_slots(x: Array) -> Array:
    """In a SIMD kernel, which is traced on one lane, the highest in its block. Elsewhere, x."""
    with contextlib.suppress(NameError):
        return lax.pmax(x, SLOTS) if isinstance(x, Tracer) else x
    return x


def any_lane(mask: Array) -> Array:
    return across_slots(mask.any())


def with_column(matrix: Array, index: Array, column: Array) -> Array:
    if _has_jax((matrix, index)):
        return lax.dynamic_update_index_in_dim(matrix, column, index, axis=1)
    matrix = matrix.copy()
    matrix[:, index] = column
    return matrix


def or_zero(array: Array) -> Array:
    """Guards an eigenvalue or SVD routine, which may never return from NaN or infinity."""
    return xp.where(xp.isfinite(array).all(), array, 0)
