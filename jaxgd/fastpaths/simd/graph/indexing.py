"""The primitives that only move entries, as views and scatters."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.lax import GatherScatterMode

from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.nodes import INDEX, Node, Shape, Subscript, apply, scatter, view


def _shifted(shape: Shape, axis: int, start: int) -> list[Subscript]:
    return [Subscript(d, start * (d == axis)) for d in range(len(shape))]


def _reshape(shape: Shape, x: Node, dimensions: Any = None, **_: Any) -> Node:
    return nodes.reshape(x if dimensions is None else transposed(x, dimensions), shape)


def transposed(x: Node, order: Sequence[int]) -> Node:
    return nodes.broadcast(
        x, tuple(x.shape[d] for d in order), map([*order].index, range(len(order)))
    )


def _slice(shape: Shape, x: Node, start_indices: Any, strides: Any, **_: Any) -> Node:
    return view(
        x, shape, [*map(Subscript, itertools.count(), start_indices, strides or [1] * len(shape))]
    )


def _rev(shape: Shape, x: Node, dimensions: Sequence[int], **_: Any) -> Node:
    axes = [
        Subscript(d, n - 1, -1) if d in dimensions else Subscript(d) for d, n in enumerate(shape)
    ]
    return view(x, shape, axes)


def _split(shape: Shape, x: Node, axis: int, sizes: Sequence[int], **_: Any) -> list[Node]:
    pieces = zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)
    return [
        view(x, (*shape[:axis], int(size), *shape[axis + 1 :]), _shifted(shape, axis, start))
        for size, start in pieces
    ]


def _unstack(shape: Shape, x: Node, axis: int, **_: Any) -> list[Node]:
    return [nodes.reshape(part, shape) for part in _split(x.shape, x, axis, [1] * x.shape[axis])]


def _concatenate(shape: Shape, *parts: Node, dimension: int, **_: Any) -> Node:
    whole, start = nodes.constant(0, parts[0].dtype, shape), 0
    for part in (part for part in parts if part.size):
        whole = scatter("set", whole, part, _shifted(shape, dimension, start))
        start += part.shape[dimension]
    return whole


def _stack(shape: Shape, *parts: Node, axis: int, **_: Any) -> Node:
    each = (*shape[:axis], 1, *shape[axis + 1 :])
    return _concatenate(shape, *(nodes.reshape(part, each) for part in parts), dimension=axis)


def _pad(shape: Shape, x: Node, filler: Node, padding_config: Any, **_: Any) -> Node:
    """Negative padding is a slice afterwards."""
    pairs = [*zip(shape, padding_config, strict=True)]
    padded = tuple(int(n + max(0, -low) + max(0, -high)) for n, (low, high, _) in pairs)
    axes = [Subscript(d, max(0, low), gap + 1) for d, (low, _, gap) in enumerate(padding_config)]
    x = scatter("set", nodes.broadcast(filler, padded), x, axes) if x.shape != padded else x
    return view(
        x, shape, [Subscript(d, max(0, -low)) for d, (low, *_) in enumerate(padding_config)]
    )


def windows(x: Node, sizes: Any, strides: Any, padding: Any, spacing: Any, dilation: Any) -> Node:
    """Sliding windows along the last axes of x, with the axes within a window after all others."""
    first = len(x.shape) - len(sizes)
    config = [(0, 0, 0)] * first + [
        (*ends, gap - 1) for ends, gap in zip(padding, spacing, strict=True)
    ]
    pairs = zip(x.shape, config, strict=True)
    padded = tuple(int(n + low + high + (n - 1) * gap) for n, (low, high, gap) in pairs)
    x = _pad(padded, x, nodes.constant(0, x.dtype), config)
    reaches = zip(padded[first:], sizes, dilation, strides, strict=True)
    counts = [(n - 1 - (size - 1) * apart) // stride + 1 for n, size, apart, stride in reaches]
    shape, offsets = (*padded[:first], *map(int, counts), *sizes), {}
    for i, size in enumerate(sizes):
        if size > 1:
            within = apply("mul", nodes.iota((size,), 0), dilation[i])
            offsets[first + i] = nodes.broadcast(within, shape, [len(padded) + i])
    axes = [Subscript(d, 0, stride) for d, stride in enumerate([*[1] * first, *strides])]
    return view(x, shape, axes, offsets)


def _clamped(start: Node, room: int) -> Node:
    """From zero to `room`. Only this keeps a computed index inside its array."""
    signed = nodes.convert(start, INDEX)
    if start.dtype == "u8":  # whose upper half has turned negative
        signed = apply("select", nodes.compare("lt", signed, 0), room + 1, signed)
    return apply("min", apply("max", signed, 0), room)


def _window(
    x: Node, shape: Shape, starts: Sequence[Node]
) -> tuple[list[Subscript], dict[int, Node]]:
    rooms = [n - size for n, size in zip(x.shape, shape, strict=True)]
    offsets = {d: _clamped(starts[d], room) for d, room in enumerate(rooms) if room}
    return [*map(Subscript, range(len(shape)))], offsets


def _dynamic_slice(shape: Shape, x: Node, *starts: Node, **_: Any) -> Node:
    return view(x, shape, *_window(x, shape, starts))


def _dynamic_update_slice(_: Shape, x: Node, update: Node, *starts: Node) -> Node:
    return scatter("set", x, update, *_window(x, update.shape, starts))


def _windows(
    x: Node, indices: Node, shape: Shape, numbers: Any, mode: Any
) -> tuple[list[Subscript], Mapping[int, Node], Node | None]:
    """For the result of a gather, or the updates of a scatter: the axes, offsets and validity."""
    window_dims, dropped, indexed, own_batch, index_batch = numbers
    batch_dims = [d for d in range(len(shape)) if d not in window_dims]
    windowed = [a for a in range(len(x.shape)) if a not in (*dropped, *own_batch)]
    dims = dict(zip(windowed, window_dims, strict=True))
    offsets, fits, each = {}, [], indices.shape[:-1]
    for i, a in enumerate(indexed):
        start = view(indices, each, [*map(Subscript, range(len(each))), Subscript(None, i)])
        clamped = _clamped(start, x.shape[a] - (shape[dims[a]] if a in dims else 1))
        offsets[a] = nodes.broadcast(clamped, shape, batch_dims)
        fits.append(nodes.compare("eq", clamped, nodes.convert(start, INDEX)))
    dims |= {a: batch_dims[b] for a, b in zip(own_batch, index_batch, strict=True)}
    valid = None
    if mode != GatherScatterMode.CLIP and fits:
        valid = functools.reduce(functools.partial(apply, "and"), fits)
        valid = nodes.broadcast(valid, shape, batch_dims)
    return [Subscript(dims.get(a)) for a in range(len(x.shape))], offsets, valid


def _gather(shape: Shape, x: Node, indices: Node, **params: Any) -> Node:
    axes, offsets, valid = _windows(x, indices, shape, params["dimension_numbers"], params["mode"])
    found = view(x, shape, axes, offsets)
    # Where an index breaks its promise to be in bounds, XLA clips a gather and drops a scatter.
    if valid is None or params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return found
    return apply("select", valid, found, params["fill_value"])


def _scatter(combiner: str, _: Shape, x: Node, indices: Node, updates: Node, **params: Any) -> Node:
    where = _windows(x, indices, updates.shape, params["dimension_numbers"], params["mode"])
    if combiner == "set" and params["update_jaxpr"] is not None:
        raise UnsupportedError("a scatter that applies a function")
    return scatter(combiner, x, updates, *where)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda shape, x, **p: nodes.broadcast(x, shape, p["broadcast_dimensions"]),
    "reshape": _reshape,
    "squeeze": lambda shape, x, **_: nodes.reshape(x, shape),
    "transpose": lambda _, x, permutation: transposed(x, permutation),
    "slice": _slice,
    "rev": _rev,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, "set"),
    **{f"scatter-{op}": functools.partial(_scatter, op) for op in ("add", "mul", "min", "max")},
}
"""Each takes the shape of the first result, and then the primitive's operands and parameters."""
