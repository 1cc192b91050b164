"""Exact identities, by which a loss and its derivative share their costly terms."""

import math
from collections.abc import Sequence
from typing import Any

from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.nodes import Node, Shape, apply, broadcast, compare


def _operand(name: str, x: Node | None) -> Node | None:
    """The first operand of x, in the shape of x, if x is that map."""
    if x and ((own := nodes.squeeze(x)).op, own.params) == ("map", name):
        return nodes.reshape(own.inputs[0], x.shape)


def neg(_: Shape, x: Node) -> Node:
    return _operand("neg", x) or apply("neg", x)


def sub(shape: Shape, x: Node, y: Node) -> Node:
    is_zero = (value := nodes.value_of(y)) is not None and not any(value.tobytes())
    return broadcast(x, shape) if is_zero else apply("sub", x, y)


def maximum(shape: Shape, x: Node, y: Node) -> Node:
    x, y = (x, y) if nodes.value_of(x) is None else (y, x)
    if (floor := nodes.value_of(y)) == -math.inf:
        return broadcast(x, shape)
    if floor is not None and not any(floor.tobytes()):  # as in a ReLU, and with fewer instructions
        return apply("select", compare("le", x, y), y, x)
    return apply("max", x, y)


def _decay(x: Node) -> Node:
    """`exp(-|x|)`, whose narrow range also saves work."""
    return apply("decay", _operand("neg", x) or x)


def exp(_: Shape, x: Node, **__: Any) -> Node:
    inner = _operand("abs", _operand("neg", x))
    return _decay(inner) if inner else apply("exp", x)


def log1p(_: Shape, x: Node, **__: Any) -> Node:
    return apply("log1p_unit" if _operand("decay", x) else "log1p", x)


def logistic(_: Shape, x: Node, **__: Any) -> Node:
    return apply(
        "div", apply("select", compare("lt", x, 0), _decay(x), 1), apply("add", _decay(x), 1)
    )


def is_finite(_: Shape, x: Node) -> Node:
    return compare("lt", apply("abs", x), math.inf)


def reduce_sum(shape: Shape, x: Node, axes: Sequence[int], **_: Any) -> Node:
    """`logsumexp` shifts by the maximum only if that is finite, and its derivative always does."""
    if (logits := _operand("sub", shifted := _operand("exp", x))) and shifted:
        top, kept = (
            nodes.reduce("max", logits, axes),
            [d for d in range(len(x.shape)) if d not in axes],
        )
        finite = is_finite(shape, top)
        if shifted is apply(
            "sub", logits, broadcast(apply("select", finite, top, 0), x.shape, kept)
        ):
            terms = apply("exp", apply("sub", logits, broadcast(top, x.shape, kept)))
            otherwise = apply("select", compare("lt", top, 0), 0, top)
            return apply("select", finite, nodes.reduce("add", terms, axes), otherwise)
    return nodes.reduce("add", x, axes)
