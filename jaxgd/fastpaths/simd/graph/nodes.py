"""The graph's nodes. Equal nodes are one object, so nothing is computed twice.

Every index that is computed is clamped before it reaches a `view` or a `scatter`.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple["Node", ...]
    params: Any
    shape: Shape
    dtype: Any
    varying: bool  # each slot has a value of its own
    depth: int  # of the innermost loop or branch that it depends on, outside which it is hoisted
    serial: int = field(default_factory=itertools.count().__next__)  # inputs have lower ones

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_free(self) -> bool:
        """Whether reading it takes index arithmetic at most, so that it is never stored."""
        if self.op == "view":
            return all(is_filled(offset) and not offset.varying for offset in self.inputs[1:])
        return self.op in ("constant", "iota", "reshape")


class Subscript(NamedTuple):
    """An index of the operand: `start + stride * index[dim]`, plus an offset if it is dynamic."""

    dim: int | None
    start: int = 0
    stride: int = 1
    dynamic: bool = False


_known: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def node(
    op: str, inputs: Iterable[Node], params: Any, shape: Shape, dtype: Any, varying: Any = None
) -> Node:
    inputs = tuple(inputs)
    varying = any(x.varying for x in inputs) if varying is None else varying
    key = op, inputs, params, tuple(shape), dtype, varying
    if (found := _known.get(key)) is None:
        found = _known[key] = Node(*key, max((x.depth for x in inputs), default=0))
    return found


def argument(shape: Shape, dtype: Any, varying: bool, depth: int) -> Node:
    return Node("argument", (), None, shape, dtype, varying, depth)


def ordered(outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All that the outputs need, inputs first. It does not look behind those that `stop` it."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (x := waiting.pop()) not in found:
            found.add(x)
            waiting += () if stop(x) else x.inputs
    return sorted(found, key=lambda x: x.serial)


def constant(value: Any, dtype: Any, shape: Shape = ()) -> Node:
    bits = np.asarray(value).astype(dtype).tobytes()  # as a number, -0.0 would equal 0.0
    return broadcast(node("constant", (), bits, (), np.dtype(dtype)), shape)


def value_of(x: Node) -> Any:
    """The constant that fills it, or None."""
    x = x.inputs[0] if x.op == "view" else x
    return np.frombuffer(x.params, x.dtype)[0] if x.op == "constant" else None


def iota(shape: Shape, dim: int) -> Node:
    return view(node("iota", (), None, (shape[dim],), INDEX), shape, [Subscript(dim)])


def view(
    x: Node, shape: Shape, axes: Sequence[Subscript], offsets: Mapping[int, Node] | None = None
) -> Node:
    """A gather, with a subscript for each axis of x. The `offsets` are shaped like the result."""
    shape, offsets = tuple(shape), offsets or {}
    if x.op == "view" and len(x.inputs) == 1 and all(a.stride == 1 for a in x.params):
        outer = [Subscript(None) if a.dim is None else axes[a.dim] for a in x.params]
        axes = [o._replace(start=o.start + a.start) for o, a in zip(outer, x.params, strict=True)]
        offsets = {i: offsets[a.dim] for i, a in enumerate(x.params) if a.dim in offsets}
        x = x.inputs[0]
    params, dynamic = _normalised(shape, axes, offsets)
    if shape == x.shape and params == tuple(
        Subscript(d if n > 1 else None) for d, n in enumerate(shape)
    ):
        return x
    return node("view", (x, *dynamic), params, shape, x.dtype)


def _normalised(shape: Shape, axes: Sequence[Subscript], offsets: Mapping[int, Node]) -> Any:
    params = tuple(
        Subscript(None, int(a.start), 1, i in offsets)
        if a.dim is None or shape[a.dim] == 1
        else Subscript(int(a.dim), int(a.start), int(a.stride), i in offsets)
        for i, a in enumerate(axes)
    )
    return params, [broadcast(offsets[i], shape) for i in sorted(offsets)]


def broadcast(x: Node, shape: Shape, dims: Iterable[int] | None = None) -> Node:
    if x.shape == shape and dims is None:
        return x
    dims = range(len(x.shape)) if dims is None else dims
    return view(
        x, shape, [Subscript(d if n > 1 else None) for d, n in zip(dims, x.shape, strict=True)]
    )


def is_filled(x: Node) -> bool:
    """Whether it is one scalar, repeated."""
    return not x.shape or all(is_broadcast(x, dim) for dim in range(len(x.shape)))


def is_broadcast(x: Node, dim: int) -> bool:
    mapped = x.op != "view" or any(axis.dim == dim for axis in x.params)
    return not mapped and all(is_broadcast(offset, dim) for offset in x.inputs[1:])


def reshape(x: Node, shape: Shape) -> Node:
    """Arrays are stored with no axes of length one, so that adding or dropping those is free."""
    if x.shape == shape:
        return x
    if long(x.shape) != long(shape):
        x = node("reshape", [squeeze(x)], None, long(shape), x.dtype)
    dims = iter(d for d, n in enumerate(shape) if n != 1)
    return view(x, shape, [Subscript(next(dims) if n != 1 else None) for n in x.shape])


def long(shape: Shape) -> Shape:
    return tuple(int(n) for n in shape if n != 1)


def squeeze(x: Node) -> Node:
    return reshape(x, long(x.shape))


def apply(name: str, *operands: Any, dtype: Any = None) -> Node:
    """An elementwise operation. Numbers take the dtype of the last node, as does the result."""
    given = [x for x in operands if isinstance(x, Node)]
    shape, kind = np.broadcast_shapes(*{x.shape for x in given}), given[-1].dtype
    inputs = [x if isinstance(x, Node) else constant(x, kind) for x in operands]
    dtype = kind if dtype is None else np.dtype(dtype)
    if shape and all(map(is_filled, inputs)):
        scalars = (view(x, (), [Subscript(None)] * len(x.shape)) for x in inputs)
        return broadcast(node("map", scalars, name, (), dtype), shape)
    inputs = [squeeze(broadcast(x, shape)) for x in inputs]
    return reshape(node("map", inputs, name, long(shape), dtype), shape)


def compare(name: str, x: Any, y: Any) -> Node:
    return apply(name, x, y, dtype=BOOL)


def convert(x: Node, dtype: Any) -> Node:
    return x if x.dtype == dtype else apply("convert", x, dtype=dtype)


def stored(x: Node, varying: bool = False) -> Node:
    """The same values, with a place of their own, and in every slot if `varying`."""
    if (x.is_free and x.size > 1) or varying > x.varying:
        return node("map", [x], "copy", x.shape, x.dtype, varying or x.varying)
    return x


def across_slots(combiner: str, x: Node) -> Node:
    return node("across", [x], combiner, x.shape, x.dtype, False) if x.varying else x


def identity(combiner: str, dtype: Any) -> Any:
    if combiner not in ("max", "min"):
        return {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1}[combiner]
    if dtype.kind in "fb":
        return ((-np.inf, np.inf) if dtype.kind == "f" else (0, 1))[combiner == "min"]
    return dtype.type(np.iinfo(dtype).max if combiner == "min" else np.iinfo(dtype).min)


def contract(combiner: str, shape: Shape, *factors: Node) -> Node:
    """Combines the product of one or two `factors` over the axes that they have after `shape`."""
    factors, dtype = tuple(map(squeeze, factors)), factors[0].dtype
    if factors[0].shape == long(shape):
        return reshape(apply("mul", *factors) if factors[1:] else factors[0], shape)
    # What the terms are combined with, and the first of them along the summed axis in `params`.
    initial, first = constant(identity(combiner, dtype), dtype, long(shape)), constant(0, INDEX)
    inputs = initial, first, *factors
    return reshape(node("contract", inputs, (combiner, None), long(shape), dtype), shape)


def reduce(combiner: str, x: Node, axes: Sequence[int]) -> Node:
    order = [d for d in range(len(x.shape)) if d not in axes] + sorted(axes)
    whole, dims = tuple(x.shape[d] for d in order), map(order.index, range(len(order)))
    return contract(combiner, whole[: len(whole) - len(axes)], broadcast(x, whole, dims))


def scatter(
    combiner: str,
    x: Node,
    updates: Node,
    axes: Sequence[Subscript],
    offsets: Mapping[int, Node] | None = None,
    valid: Node | None = None,
) -> Node:
    """Combines each `valid` update with the entry of x that a `view` would read in its place."""
    kept = [i for i, n in enumerate(x.shape) if n != 1]
    moved = {kept.index(i): offset for i, offset in (offsets or {}).items() if i in kept}
    params, dynamic = _normalised(updates.shape, [axes[i] for i in kept], moved)
    valid = broadcast(valid or constant(True, BOOL), updates.shape)
    inputs = squeeze(x), updates, valid, *dynamic
    return reshape(node("scatter", inputs, (combiner, params), long(x.shape), x.dtype), x.shape)
