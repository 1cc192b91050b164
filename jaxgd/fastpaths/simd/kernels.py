"""Builds the kernel for a function of some lanes, checks it, and keeps the latest few."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.core.backend import SLOTS, to_host
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import shapes, take
from jaxgd.fastpaths.simd import reference
from jaxgd.fastpaths.simd.compiler import Executable, Vectors, translate

Trials = Callable[[Any, Any], Iterable[tuple[Any, Any]]]
"""From a call's arguments with one lane, to those on which the kernel is checked."""

KEPT = 64


class Checked(NamedTuple):
    executable: Executable
    output: Any  # the tree structure of the result

    def __call__(self, shared: Any, own: Any, threads: int) -> Any:
        results = self.executable(jax.tree.leaves(shared), jax.tree.leaves(own), threads)
        return self.output.unflatten(results)


def kernel_for(
    function: Callable[[Any, Any], Any], vectors: Vectors, shared: Any, own: Any, trials: Trials
) -> Checked | None:
    """For `function(shared, own)`, where `own` and the result have a lane axis. It may decline."""
    found = remembered((function, vectors, setting(), signature(shared), signature(own, drop=1)))
    if not found:
        try:
            found.append(_built(function, vectors, shared, take(to_host(own), slice(1)), trials))
        except UnsupportedError:
            found.append(None)
    return found[0]


def setting() -> Any:
    """What else a kernel depends on."""
    return tuning(), jax.dtypes.canonicalize_dtype(float)


def signature(tree: Any, drop: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[
        (leaf.shape[drop:], leaf.dtype) if hasattr(leaf, "dtype") else None for leaf in leaves
    ]


@functools.lru_cache(maxsize=KEPT)
def remembered(key: Any) -> list[Any]:
    return []


@lenient()
def _built(function: Any, vectors: Vectors, shared: Any, own: Any, trials: Trials) -> Checked:
    trace = jax.make_jaxpr(lambda *args: function(*args), axis_env=[(SLOTS, 1)], return_shape=True)
    # JAX would narrow or weakly type the others, and NumPy cannot hold a key.
    for leaf in jax.tree.leaves((shared, own)):
        dtype = getattr(leaf, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype != jax.dtypes.canonicalize_dtype(dtype):
            raise UnsupportedError(f"an argument of type {dtype or type(leaf)}")
    closed, result = trace(*shapes((shared, own)))
    executable = Executable(translate(closed, len(jax.tree.leaves(shared)), vectors))
    for trial in trials(shared, own):
        common, lane = map(jax.tree.leaves, to_host(trial))
        if not _agrees(closed, common + lane, executable(common, lane, 1)):
            warnings.warn(
                "jaxgd's SIMD kernel for this problem disagrees with NumPy, so XLA runs in its "
                "place. The results are right, but slower: please report the cost.",
                RuntimeWarning,
                stacklevel=2,
            )
            raise UnsupportedError("a mismatch")
    return Checked(executable, jax.tree.structure(result))


@jax.ensure_compile_time_eval()
def _agrees(closed: Any, inputs: Sequence[Any], results: Sequence[Any]) -> bool:
    """To rounding, or to what random errors of that size in each operation do to a result."""
    expected = reference.evaluate(closed, inputs)
    errors = np.array([*map(_distance, results, expected)])
    allowed = np.array([*map(_rounding, expected)], float)
    for seed in range(4):
        if (errors <= allowed).all():
            break
        noisy = reference.evaluate(
            closed, inputs, functools.partial(_nudged, np.random.default_rng(seed))
        )
        allowed += 8 * np.array([*map(_distance, noisy, expected)])
    return bool((errors <= allowed).all())


def _distance(x: Any, y: Any) -> float:
    same = (x == y) | ((x != x) & (y != y))
    apart = np.where(same, 0, abs(x.astype(float) - y.astype(float)))
    return float(np.nan_to_num(apart, nan=np.inf, posinf=np.inf).max())


def _rounding(x: Any) -> float:
    if x.dtype.kind != "f":
        return 0
    kind = np.finfo(x.dtype)
    return 64 * kind.eps * abs(x).max(where=np.isfinite(x), initial=0) + kind.tiny / kind.eps


def _nudged(rng: np.random.Generator, x: Any) -> Any:
    units = rng.integers(-8, 9, x.shape, np.int8).astype(x.dtype)
    return np.asarray(x * (1 + np.finfo(x.dtype).eps * units))
