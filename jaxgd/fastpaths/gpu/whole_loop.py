"""Many steps of a small problem in one launch, with a block of threads for each lane.

The step is traced, not written again. XLA computes what is the same at every step, once, and the
kernel does the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as mg
from jax.extend.core import Jaxpr

from jaxgd.core.tracing import graphs
from jaxgd.core.tracing.graphs import UnsupportedError, count, is_vector, part, shape
from jaxgd.core.tracing.jaxprs import CALLS
from jaxgd.core.vectors import shapes
from jaxgd.fastpaths.analysis.elementwise import DTYPES, evaluate, is_elementwise
from jaxgd.fastpaths.gpu import mosaic, vectors
from jaxgd.fastpaths.gpu.mosaic import THREADS, padded, restored, round_up, storable

_MOST_ENTRIES = 160 * THREADS  # of the matrices, which stay in registers
_MOST_CARRIED = 32 * THREADS  # entries in the vectors that change from step to step
_LONGEST_VECTOR = 32 * THREADS
_MOST_EXCHANGES = 32  # between threads in one step. With more, XLA's few launches are as quick.


def repeat(
    body: Callable[[Any, Any, Any], tuple[Any, Any]],
    carry: Any,
    own: Any,
    first: Any,
    last: Any,
    slots: int,
) -> tuple[Any, jax.Array | None]:
    """Does `carry, note = body(step, carry, own)` in each lane, for `first <= step < last`.

    Returns the carry, and the notes of the steps below `slots`, (lanes, slots), or None if the
    body makes none. A slot whose step was not taken holds anything.
    """
    lanes, (carried, structure) = len(jax.tree.leaves(carry)[0]), jax.tree.flatten(carry)
    traced = jax.make_jaxpr(body)(np.int32(0), *shapes((carry, own), drop=1))
    jaxpr, constants = graphs.inlined(traced.jaxpr, CALLS), len(traced.consts)
    looping = jaxpr.invars[constants : constants + 1 + len(carried)]
    settings = jaxpr.invars[constants + len(looping) :]

    # A scalar's broadcast stays in the kernel, where it takes no registers.
    moving, personal = graphs.dependents(jaxpr, looping), graphs.dependents(jaxpr, settings)
    inside = [
        eqn
        for eqn in jaxpr.eqns
        if eqn.outvars[0] in moving or (is_elementwise(eqn) and _only_spreads(eqn))
    ]
    fixed = [v for v in graphs.operands(inside, jaxpr.outvars) if v not in moving]
    groups = (
        [v for v in fixed if is_vector(v) and v not in personal],
        [v for v in fixed if is_vector(v) and v in personal],
        [v for v in fixed if not is_vector(v)],
    )
    order = [variable for group in groups for variable in group]
    step = part(jaxpr, [*looping, *order], jaxpr.outvars)
    _check(step)

    ahead = part(jaxpr, [*jaxpr.invars[:constants], *settings], order)
    values = jax.vmap(
        lambda _, own: graphs.as_function(ahead)(*traced.consts, *own),
        out_axes=[0 if variable in personal else None for variable in order],
    )(jnp.arange(lanes), jax.tree.leaves(own))
    known = dict(zip(order, values, strict=True))
    shared, private, matrices = ([known[variable] for variable in group] for group in groups)
    bounds = [jnp.int32(first), jnp.int32(last)]
    carried, notes = _launch(step, slots, carried, [*bounds, *shared], private, matrices)
    return structure.unflatten(carried), notes[:, :slots] if len(step.outvars) > len(
        carried
    ) else None


def _only_spreads(eqn: Any) -> bool:
    return len(eqn.invars) == 1 == count(eqn.invars[0]) < count(eqn.outvars[0])


def _check(step: Jaxpr) -> None:
    matrices = [variable for variable in step.invars if not is_vector(variable)]
    atoms: list[Any] = [*step.invars, *(v for eqn in step.eqns for v in eqn.outvars)]
    if any(getattr(atom.aval, "dtype", None) not in DTYPES for atom in atoms):
        raise UnsupportedError("a dtype other than float32, int32 and bool")
    if any(len(shape(matrix)) != 2 or not count(matrix) for matrix in matrices):
        raise UnsupportedError("an array that is neither a vector nor a matrix")
    if not all(map(is_vector, step.outvars)):
        raise UnsupportedError("a matrix that changes from step to step")
    deals = [vectors.Deal.best(*shape(matrix)) for matrix in matrices]
    if (
        sum(deal.height * deal.width for deal in deals) > _MOST_ENTRIES
        or sum(map(count, step.outvars)) > _MOST_CARRIED
        or _longest(step) > _LONGEST_VECTOR
    ):
        raise UnsupportedError("too large for one block")
    if sum(len(eqn.invars) for eqn in step.eqns if not is_elementwise(eqn)) > _MOST_EXCHANGES:
        raise UnsupportedError("too many exchanges between threads")


def _longest(step: Jaxpr) -> int:
    atoms = [*step.invars, *(variable for eqn in step.eqns for variable in eqn.outvars)]
    return max(max(shape(atom), default=1) for atom in atoms)


class Place(NamedTuple):
    """Where a value lies in a pair of buffers: one of floats, and one of integers."""

    like: Any
    buffer: int
    at: int

    def view(self, refs: Sequence[Any]) -> Any:
        room = vectors.room(self.like.size)
        return refs[self.buffer], pl.ds(self.at, *room) if room else self.at

    def read(self, refs: Sequence[Any], lane: Any) -> jax.Array:
        ref, at = self.view(refs)
        scalar = self.like.size == 1
        value = ref[lane, at] if scalar else mosaic.load(ref.at[lane, at], vectors.LAYOUT)
        return restored(value, self.like)

    def write(self, refs: Sequence[Any], lane: Any, value: jax.Array) -> None:
        ref, at = self.view(refs)
        ref[lane, at] = storable(value)

    def unpack(self, buffers: Sequence[jax.Array]) -> jax.Array:
        entries = buffers[self.buffer][:, self.at : self.at + self.like.size]
        return restored(entries, self.like).reshape(len(entries), *self.like.shape)


def _pack(arrays: Sequence[jax.Array], lanes: int) -> tuple[list[jax.Array], list[Place]]:
    """Two buffers for any number of arrays, so that XLA launches little around the kernel."""
    pieces, places = [[jnp.zeros((lanes, 1), dtype)] for dtype in (jnp.float32, jnp.int32)], []
    for array in arrays:
        like, buffer = shapes(array, drop=1), int(array.dtype != jnp.float32)
        places.append(Place(like, buffer, sum(piece.shape[1] for piece in pieces[buffer])))
        pieces[buffer].append(padded(storable(array).reshape(lanes, -1), *vectors.room(like.size)))
    return [jnp.concatenate(some, 1) for some in pieces], places


def _launch(
    step: Jaxpr, slots: int, carried: Any, shared: Any, private: Any, matrices: Any
) -> tuple[list[jax.Array], jax.Array]:
    lanes, moving = len(carried[0]), len(carried)
    state, state_places = _pack(carried, lanes)
    own, own_places = _pack(private, lanes)
    common, common_places = _pack([array[None] for array in shared], 1)
    deals = [vectors.Deal.best(*matrix.shape[-2:]) for matrix in matrices]
    matrices = [padded(matrix, *deal[1:]) for matrix, deal in zip(matrices, deals, strict=True)]

    def body(state: Any, own: Any, common: Any, matrix_refs: Any, *outputs: Any) -> None:
        lane, (*results, notes, scratch) = lax.axis_index("lane"), outputs
        first, last, *fixed = [place.read(common, 0) for place in common_places]
        fixed += [place.read(own, lane) for place in own_places]
        refs = [ref.at[lane] if len(ref.shape) == 3 else ref for ref in matrix_refs]
        resident = list(map(vectors.Matrix.load, refs, deals))

        def advance(number: Any, values: Any) -> Any:
            inputs = [number, *map(restored, values, carried), *fixed, *resident]
            made = evaluate(step, inputs, vectors.Block(scratch))
            for note in made[moving:]:
                notes[lane, jnp.minimum(number, slots)] = jnp.asarray(note)
            sizes = (place.like.size for place in state_places)
            return [storable(value) for value in map(vectors.held, made, sizes)]

        values = [storable(place.read(state, lane)) for place in state_places]
        values = lax.fori_loop(first, last, advance, values)
        for place, value in zip(state_places, values, strict=True):
            place.write(results, lane, value)

    out_type = [*shapes(state), jax.ShapeDtypeStruct((lanes, slots + 1), jnp.float32)]
    scratch = mg.SMEM((round_up(_longest(step), THREADS) + THREADS,), jnp.float32)
    *state, notes = mosaic.launch(body, out_type, [scratch], lane=lanes)(
        state, own, common, matrices
    )
    return [place.unpack(state) for place in state_places], notes
