"""Compiles one lane's jaxpr into a function of any number of lanes."""

import collections
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.tracing import graphs
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tuning import tuning
from jaxgd.fastpaths.simd.codegen import targets
from jaxgd.fastpaths.simd.codegen.code import Code, Value
from jaxgd.fastpaths.simd.codegen.emitter import Emitter, Machine
from jaxgd.fastpaths.simd.codegen.memory import LINE, Buffer, Scratch, dense, storage
from jaxgd.fastpaths.simd.graph import control, nodes
from jaxgd.fastpaths.simd.graph.lowering import Lowering, dtype_of
from jaxgd.fastpaths.simd.graph.nodes import INDEX, Node
from jaxgd.fastpaths.simd.tiling.tiler import Tiler

_POINTERS = "shared", "inputs", "outputs", "scratch", "counter"


class Vectors(NamedTuple):
    """What a vector holds."""

    target: targets.Target
    width: int
    holds: str  # "lanes", the "rows" of one lane, or consecutive "entries" of its arrays

    @property
    def lanes(self) -> int:
        """In a block."""
        return self.width if self.holds == "lanes" else 1


@dataclass(frozen=True)
class Translation:
    text: str
    vectors: Vectors
    constants: tuple[np.ndarray, ...]
    inputs: np.dtype  # a block's, as one record
    outputs: np.dtype
    results: tuple[Any, ...]  # their shapes and dtypes
    scratch_bytes: int


def translate(closed: Any, shared: int, vectors: Vectors) -> Translation:
    """The outputs, and the inputs after the `shared` ones, have a lane axis of length one."""
    if not all(aval.size for aval in (*closed.in_avals, *closed.out_avals)):
        raise UnsupportedError("an empty array")
    varying, invars = vectors.holds == "lanes", closed.jaxpr.invars
    arguments = [
        nodes.argument(
            nodes.long(graphs.shape(v)), dtype_of(v), varying and i >= shared, int(i >= shared)
        )
        for i, v in enumerate(invars)
    ]
    lowering = Lowering(Tiler(vectors.width, vectors.width if vectors.holds == "rows" else 1))
    given = [*map(nodes.reshape, arguments, map(graphs.shape, invars))]
    results = [nodes.stored(nodes.squeeze(x), varying) for x in lowering.body(closed, given, 1)]
    (block,), hoisted = control.closed(arguments[shared:], [results], 1)
    common = (*arguments[:shared], *lowering.arrays)
    records = _record(arguments[shared:], vectors.lanes), _record(results, vectors.lanes)

    code = Code()
    machine = Machine(code, Scratch(code, "%scratch"), vectors.width, vectors.target.registers)

    def buffer(base: str, offset: int, x: Node, slots: int) -> Buffer:
        strides = dense(x.shape, storage(x.dtype).itemsize * slots)
        return Buffer(code, base, offset, x.shape, x.dtype, slots, strides)

    def fields(pointer: str, record: Any, number: Value, likes: Sequence[Node]) -> list[Buffer]:
        base = code.named(f"getelementptr i8, ptr %{pointer}, {number * record.itemsize}")
        return [
            buffer(base, record.fields[str(i)][1], x, vectors.lanes) for i, x in enumerate(likes)
        ]

    with targets.flushing_subnormals(code, vectors.target):
        places = (
            code.named(f"getelementptr ptr, ptr %shared, i64 {i}") for i in range(len(common))
        )
        arrays = [
            buffer(code.named(f"load ptr, ptr {p}"), 0, x, 1)
            for p, x in zip(places, common, strict=True)
        ]
        captured = Emitter(machine, control.Body(common, tuple(hoisted)), arrays).outputs
        # Threads count the blocks down together, so none idles while another has several left.
        head, body, after = code.label(), code.label(), code.label()
        code.enter(head)
        number = Value(code, code.named("atomicrmw sub ptr %counter, i64 1 monotonic"), INDEX) - 1
        code.enter(body, f"br {number >= 0}, label %{body}, label %{after}")
        with code.scope():
            own = fields("inputs", records[0], number, arguments[shared:])
            Emitter(machine, block, own + captured).finish(
                fields("outputs", records[1], number, results)
            )
        code.enter(after, f"br label %{head}")
    if machine.scratch.bytes > tuning().simd_bytes:
        raise UnsupportedError("too much memory")
    text = code.text(f"void @run({', '.join(f'ptr %{name}' for name in _POINTERS)})")
    constants, likes = tuple(lowering.arrays.values()), tuple(closed.out_avals)
    return Translation(text, vectors, constants, *records, likes, machine.scratch.bytes)


def _record(arrays: Sequence[Node], lanes: int) -> np.dtype:
    fields = [(str(i), storage(x.dtype), (x.size, lanes)) for i, x in enumerate(arrays)]
    return np.dtype(fields, align=True)


class Executable:
    def __init__(self, source: Translation) -> None:
        self.source = source
        self._run = targets.loaded(source.text, source.vectors.target, len(_POINTERS))
        self._local = threading.local()

    def __call__(self, shared: Sequence[Any], own: Sequence[Any], threads: int) -> list[np.ndarray]:
        source, count = self.source, len(own[0])
        results = [np.empty((count, *like.shape[1:]), like.dtype) for like in source.results]
        arrays = [np.ascontiguousarray(_stored(array)) for array in (*shared, *source.constants)]
        each = source.inputs.itemsize + source.outputs.itemsize
        most = source.vectors.lanes * max(4 * threads, tuning().simd_call_bytes // each)
        parts = [slice(first, first + most) for first in range(0, count, most)]
        # With enough parts, each thread also copies its own, while they are in its cache.
        apart = len(parts) >= 2 * threads > 2

        def run(part: slice) -> None:
            given, made = ([x[part] for x in tree] for tree in (own, results))
            self._run_blocks(arrays, given, made, 1 if apart else threads)

        with (
            concurrent.futures.ThreadPoolExecutor(threads)
            if apart
            else contextlib.nullcontext() as pool
        ):
            collections.deque(pool.map(run, parts) if pool else map(run, parts), maxlen=0)
        return results

    def once(self, shared: Sequence[np.ndarray], results: Iterable[np.ndarray]) -> None:
        """A quick call, for a lone lane that reads only `shared`. No array may be Boolean."""
        source = self.source
        if not (buffers := vars(self._local)):
            scratch = np.empty(source.scratch_bytes + LINE, np.uint8)
            records = np.zeros(1, source.inputs), np.empty(1, source.outputs)
            table = np.array([x.ctypes.data for x in (*shared, *source.constants)], np.uintp)
            counter = np.empty((), INDEX)
            kept = table, *records, scratch[-scratch.ctypes.data % LINE :], counter
            fields = [records[1][name].ravel() for name in source.outputs.names or ()]
            buffers["all"] = kept, fields, [array.ctypes.data for array in kept]
        (table, *_, counter), fields, pointers = buffers["all"]
        table[: len(shared)], counter[()] = [x.ctypes.data for x in shared], 1
        self._run(*pointers)
        for result, field in zip(results, fields, strict=True):
            result[:] = field

    def _run_blocks(self, arrays: Any, own: Any, results: Any, threads: int) -> None:
        """The last lane fills up its block."""
        source, count, width = self.source, len(own[0]), self.source.vectors.lanes
        blocks = -(-count // width)
        inputs, outputs = np.empty(blocks, source.inputs), np.empty(blocks, source.outputs)
        lanes = np.minimum(np.arange(blocks * width), count - 1) if count % width else slice(None)
        for name, array in zip(source.inputs.names or (), own, strict=True):
            inputs[name] = _stored(array)[lanes].reshape(blocks, width, -1).swapaxes(1, 2)
        table, counter = (
            np.array([a.ctypes.data for a in arrays], np.uintp),
            np.array(blocks, INDEX),
        )

        def work(_: Any = arrays) -> None:  # which a thread keeps alive, even after Ctrl-C
            scratch = np.empty(source.scratch_bytes + LINE, np.uint8)
            aligned = scratch[-scratch.ctypes.data % LINE :]
            self._run(*(a.ctypes.data for a in (table, inputs, outputs, aligned, counter)))

        helpers = [_threads().submit(work) for _ in range(min(threads, blocks) - 1)]
        work()
        for helper in helpers:
            helper.cancel() or helper.result()  # pyright: ignore[reportUnusedExpression]
        for name, result in zip(source.outputs.names or (), results, strict=True):
            entries = outputs[name].swapaxes(1, 2)
            if count % width:
                entries = entries.reshape(blocks * width, -1)[:count]
            result.reshape(entries.shape)[...] = entries


def _stored(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return -array.astype(storage(array.dtype)) if array.dtype == bool else array


@functools.cache
def _threads() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(2**10, "jaxgd")  # each starts when it is needed
