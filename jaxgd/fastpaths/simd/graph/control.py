"""Loops and branches. Whatever does not depend on a body's arguments is hoisted out of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.nodes import INDEX, Node, apply, reshape, squeeze, stored

Function = Callable[[list[Node]], list[Node]]
_COPIED_UP_TO = 64  # entries in a view that goes into a branch


class Body(NamedTuple):
    inputs: tuple[Node, ...]  # its arguments, then what it captures
    outputs: tuple[Node, ...]


def closed(
    arguments: Sequence[Node], results: Sequence[Sequence[Node]], depth: int
) -> tuple[tuple[Body, ...], list[Node]]:
    """A body for each list of results, and the nodes outside that they need."""

    def is_captured(x: Node) -> bool:
        return x.depth < depth and x.op != "constant" and not (x.is_free and x.size > 1)

    needed = nodes.ordered((x for outputs in results for x in outputs), is_captured)
    captured = [*filter(is_captured, needed)]
    return tuple(Body((*arguments, *captured), tuple(outputs)) for outputs in results), captured


def while_loop(depth: int, test: Function, step: Function, initial: Sequence[Node]) -> list[Node]:
    """`depth` is the body's. Slots that have failed the test stay as they are."""
    _refuse_empty(initial)
    shapes, varying = [x.shape for x in initial], [x.varying for x in initial]
    while True:
        carry = [
            nodes.argument(nodes.long(x.shape), x.dtype, varies, depth)
            for x, varies in zip(initial, varying, strict=True)
        ]
        given = [*map(reshape, carry, shapes)]
        (goes_on,), moved = test(given), [*map(squeeze, step(given))]
        if goes_on.varying:
            moved = [apply("select", goes_on, *pair) for pair in zip(moved, carry, strict=True)]
        before, varying = varying, [a.varying or b.varying for a, b in zip(carry, moved)]  # noqa: B905
        if varying == before:
            break
    results = [nodes.across_slots("or", goes_on)], [*map(stored, moved, varying)]
    bodies, captured = closed(carry, results, depth)
    loop = nodes.node("while", (*map(squeeze, initial), *captured), bodies, (), None)
    return [*map(reshape, _results(loop, carry), shapes)]


def fori_loop(depth: int, end: Node, step: Function, initial: list[Node]) -> list[Node]:
    """`step` gets the counter, and then the carry."""

    def test(carry: list[Node]) -> list[Node]:
        return [nodes.compare("lt", carry[0], end)]

    def counted(carry: list[Node]) -> list[Node]:
        return [apply("add", carry[0], 1), *step(carry)]

    return while_loop(depth, test, counted, [nodes.constant(0, INDEX), *initial])[1:]


def switch(
    depth: int, index: Node, branches: Sequence[Function], operands: Sequence[Node]
) -> list[Node]:
    """If slots differ in the index, every branch is computed."""
    if index.varying:
        results = zip(*(branch([*operands]) for branch in branches), strict=True)
        return [select(index, *cases) for cases in results]
    # What is computed from an argument stays in its branch. Only what no loop changes may leave.
    passed = {
        x: nodes.argument(x.shape, x.dtype, x.varying, depth)
        for x in map(squeeze, operands)
        if x.depth >= min(depth - 1, 2) and not (x.is_free and x.size > _COPIED_UP_TO)
    }
    given = [reshape(passed.get(squeeze(x), x), x.shape) for x in operands]
    results = [branch(given) for branch in branches]
    _refuse_empty([*operands, *results[0]])
    varying = [any(x.varying for x in cases) for cases in zip(*results, strict=True)]
    outputs = [[*map(stored, map(squeeze, own), varying)] for own in results]
    bodies, captured = closed([*passed.values()], outputs, depth)
    choice = nodes.node("switch", (index, *map(stored, passed), *captured), bodies, (), None)
    return [*map(reshape, _results(choice, outputs[0]), (x.shape for x in results[0]))]


def select(index: Node, *cases: Node) -> Node:
    if index.dtype == bool:
        return (
            apply("select", index, cases[-1], cases[0]) if cases[0] is not cases[-1] else cases[0]
        )
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = apply("select", nodes.compare("ge", index, i), case, chosen)
    return chosen


def _results(owner: Node, likes: Sequence[Node]) -> list[Node]:
    return [
        nodes.node("result", [owner], i, x.shape, x.dtype, x.varying) for i, x in enumerate(likes)
    ]


def _refuse_empty(arrays: Sequence[Node]) -> None:
    if not all(x.size for x in arrays):  # every loop that is written runs at least once
        raise UnsupportedError("an empty array")
