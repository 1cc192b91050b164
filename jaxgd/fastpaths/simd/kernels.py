"""Builds the kernel for a function of some lanes, and checks it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.core.backend import SLOTS, to_host
from jaxgd.core.precision import lenient
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.vectors import shapes, take
from jaxgd.fastpaths.simd import reference
from jaxgd.fastpaths.simd.compiler import Executable, Vectors, translate
from jaxgd.fastpaths.verification import MismatchError, agrees, signature, verified

Trials = Callable[[Any, Any], Iterable[tuple[Any, Any]]]
"""From a call's arguments with one lane, to those on which the kernel is checked."""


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
    key = function, vectors, signature(shared), signature(own, drop=1)
    return verified(
        "SIMD", key, lambda: _built(function, vectors, shared, take(to_host(own), slice(1)), trials)
    )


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
        expected = functools.partial(reference.evaluate, closed, common + lane)
        with jax.ensure_compile_time_eval():
            if not agrees(executable(common, lane, 1), expected):
                raise MismatchError("NumPy")
    return Checked(executable, jax.tree.structure(result))
