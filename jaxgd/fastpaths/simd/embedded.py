"""Inside `jit`, runs a second-order solve as one kernel, which XLA calls back to.

Such a solve is some thousand small operations, on each of which XLA spends longer than its work.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback

from jaxgd.core.backend import bound, is_traced
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tuning import tuning
from jaxgd.core.vectors import shapes, size
from jaxgd.fastpaths.simd import kernels
from jaxgd.fastpaths.simd.choice import lone_vectors
from jaxgd.fastpaths.simd.running import as_lane
from jaxgd.fastpaths.verification import KEPT
from jaxgd.loop.derivatives import whole_loop
from jaxgd.loop.task import Kernel, Plan

_PACKED_UP_TO = 1024  # entries in an input; each separate array costs the callback microseconds


def embedded(plan: Plan) -> Plan | None:
    task = plan.task
    if not task.solver.is_second_order or size(plan.start.like) > tuning().embedded_parameters:
        return None
    if jax.device_count() > 1 or not (vectors := lone_vectors(plan, jax.devices()[0])):
        return None
    leaves = jax.tree.leaves(inputs := (task, plan.start, plan.inputs, plan.ends))
    has_keys = not all(isinstance(leaf.dtype, np.dtype) for leaf in leaves)
    if has_keys or sum(leaf.size for leaf in leaves) > tuning().simd_entries:
        return None
    packing = _Packing.of(inputs, _PACKED_UP_TO)
    # Values that are still unknown cannot be checked on, so random ones stand in for them.
    packed = packing.packed(jax.tree.map(_known, inputs))
    function, lane = bound(as_lane, bound(_packed_loop, packing)), np.zeros(1, np.int32)
    trials = functools.partial(_one_step, packing)
    kernel = kernels.kernel_for(function, vectors, (packed,), lane, trials)
    return kernel and plan.on_path("simd", kernel=Embedded(kernel.executable, packing))


@dataclasses.dataclass(frozen=True)
class _Packing:
    """A pytree as a list of arrays: one vector for each dtype, and then the large leaves."""

    structure: Any
    leaves: tuple[Any, ...]  # their shapes
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: Any, most: float) -> "_Packing":
        (leaves, structure), groups = jax.tree.flatten(shapes(tree)), {}
        for i, leaf in enumerate(leaves):
            groups.setdefault(_stored(leaf).name if leaf.size <= most else i, []).append(i)
        return cls(structure, tuple(leaves), tuple(map(tuple, groups.values())))

    def packed(self, tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        xp = jnp if is_traced(leaves) else np
        vectors = [xp.asarray(leaf, _stored(leaf)).ravel() for leaf in leaves]
        return [xp.concatenate([vectors[i] for i in group]) for group in self.groups]

    def unpacked(self, vectors: list[Any]) -> Any:
        found = {}
        for group, vector in zip(self.groups, vectors, strict=True):
            ends = np.cumsum([self.leaves[i].size for i in group])
            for i, end in zip(group, ends, strict=True):
                like = self.leaves[i]
                found[i] = vector[end - like.size : end].reshape(like.shape).astype(like.dtype)
        return self.structure.unflatten(found[i] for i in range(len(found)))


@pytree
class Embedded(Kernel):
    executable: Any = static()
    packing: _Packing = static()

    def whole_loop(self, inputs: Any) -> Any:
        return _called_back(self.executable, self.packing)(*inputs)


@functools.lru_cache(maxsize=KEPT)
def _called_back(executable: Any, packing: _Packing) -> Callable[..., Any]:
    result = _Packing.of(
        jax.eval_shape(whole_loop, *packing.structure.unflatten(packing.leaves)), math.inf
    )
    likes = [jax.ShapeDtypeStruct(like.shape[1:], like.dtype) for like in executable.source.results]

    def callback(_: Any, results: Any, *arrays: Any) -> None:
        executable.once([*map(np.asarray, arrays)], map(np.asarray, results))

    @custom_vmap
    def run(*inputs: Any) -> Any:
        return result.unpacked(buffer_callback(callback, likes)(*packing.packed(inputs)))

    @run.def_vmap
    def _(_: int, batched: Any, *inputs: Any) -> Any:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        found = jax.vmap(whole_loop, axes)(*inputs)
        return found, jax.tree.map(lambda _: True, found)

    return jax.jit(run)


def _packed_loop(packing: _Packing, packed: list[Any]) -> list[Any]:
    result = whole_loop(*packing.unpacked(packed))
    return _Packing.of(result, math.inf).packed(result)


def _one_step(packing: _Packing, shared: Any, lane: Any) -> Iterator[Any]:
    """With a check on either side, and a certificate."""
    task, *rest = packing.unpacked(shared[0])
    first, checks = rest[-1][0][0], task.schedule.checks.copy()
    checks[1] = first + 1
    schedule = dataclasses.replace(task.schedule, checks=checks, last=checks[1])
    yield (packing.packed((dataclasses.replace(task, schedule=schedule), *rest)),), lane


def _known(leaf: Any) -> np.ndarray:
    if not is_traced(leaf):
        return np.asarray(leaf)
    return np.random.default_rng(leaf.shape).uniform(0.1, 1, leaf.shape).astype(leaf.dtype)


def _stored(leaf: Any) -> np.dtype:
    return np.dtype(np.int32 if leaf.dtype == bool else leaf.dtype)
