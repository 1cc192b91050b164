"""Runs a function through the compiler alone, with no check to fall back on."""

import jax
import numpy as np

from jaxgd.core.vectors import shapes, take
from jaxgd.fastpaths.simd.codegen.targets import on_this_machine
from jaxgd.fastpaths.simd.compiler import Executable, Vectors, translate

SLOTS = ["lanes", "rows", "entries"]


def source_of(function, shared, own, holds="lanes", target=None):
    """`function(shared, lane)`, where `own` has a lane axis."""

    def one(shared, own):
        return jax.tree.map(lambda x: x[None], function(shared, take(own, 0)))

    closed = jax.make_jaxpr(one)(*shapes((shared, take(own, slice(1)))))
    target = target or on_this_machine()
    width = target.vector_bytes // jax.dtypes.canonicalize_dtype(float).itemsize
    return translate(closed, len(jax.tree.leaves(shared)), Vectors(target, width, holds))


def compiled(function, shared, own, holds="lanes", target=None, threads=1):
    executable = Executable(source_of(function, shared, own, holds, target))
    return executable(jax.tree.leaves(shared), jax.tree.leaves(own), threads)


def by_xla(function, shared, own):
    return [*map(np.asarray, jax.tree.leaves(jax.jit(jax.vmap(function, (None, 0)))(shared, own)))]
