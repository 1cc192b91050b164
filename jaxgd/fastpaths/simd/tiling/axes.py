"""Finds the axes that run through a graph, and what tiling along one would have to compute."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.nodes import Node, Subscript


class Link(NamedTuple):
    """An axis as one operation sees it."""

    length: int
    output: int | None  # None if it is summed over
    inputs: dict[int, int]  # for those that have it, by position


def _links(x: Node) -> Iterator[Link]:
    def shared(first: int, dim: int) -> dict[int, int]:
        return dict.fromkeys(range(first, len(x.inputs)), dim)

    if x.op == "map":
        yield from (Link(n, d, shared(0, d)) for d, n in enumerate(x.shape))
    elif x.op == "reshape":
        for d, n in enumerate(x.shape):
            if x.inputs[0].shape[: d + 1] == x.shape[: d + 1]:
                yield Link(n, d, {0: d})
    elif x.op == "contract":
        for d, n in enumerate(x.inputs[2].shape):
            kept = d < len(x.shape)
            yield Link(n, d, shared(2, d) | {0: d}) if kept else Link(n, None, shared(2, d))
    elif x.op in ("view", "scatter"):
        combiner, axes = (None, x.params) if x.op == "view" else x.params
        for d, n in enumerate(x.inputs[1].shape if combiner else x.shape):
            mapped = [a for a, axis in enumerate(axes) if axis.dim == d]
            if mapped and axes[a := mapped[0]] == Subscript(d) and x.inputs[0].shape[a] == n:
                yield Link(n, a if combiner else d, shared(1, d) | {0: a})
            elif not mapped and (combiner == "add" or not (combiner or nodes.is_broadcast(x, d))):
                yield Link(n, None if combiner else d, shared(1, d))


def summed_axes(graph: list[Node]) -> list[dict[Node, Link]]:
    """The operations along each axis that one of them sums over, found by union-find."""
    parents: dict[tuple[Node, int], tuple[Node, int]] = {}

    def root(key: tuple[Node, int]) -> tuple[Node, int]:
        while key in parents:
            key = parents[key]
        return key

    found = []
    for x, link in ((y, own) for y in graph for own in _links(y) if own.length > 1):
        keys = [(x.inputs[i], d) for i, d in link.inputs.items()]
        keys = [key for key in keys if not nodes.is_broadcast(*key)]
        own = x, -1 - len(found) if link.output is None else link.output
        first, *others = map(root, [*keys, own])
        parents.update((other, first) for other in others if other != first)
        found.append((first, x, link))
    axes = collections.defaultdict(dict)
    for key, x, link in found:
        axes[root(key)].setdefault(x, link)
    return [own for own in axes.values() if any(link.output is None for link in own.values())]


class Uses:
    """Which nodes are wanted whole, and which in tiles. Those that are `kept` are never redone."""

    def __init__(
        self, graph: list[Node], outputs: list[Node], links: dict[Node, Link], kept: set[Node]
    ) -> None:
        self.graph, self.outputs, self.links, self.kept = graph, outputs, links, kept
        self.whole, self.tiles = set(outputs), set[Node]()
        for x in reversed(graph):
            if x in self.whole and not self.is_sink(x):
                self.whole.update(x.inputs)
            if x in self.tiles or (x in self.whole and self.is_sink(x)):
                for i, operand in enumerate(x.inputs):
                    (self.tiles if self.takes_tile(x, i) else self.whole).add(operand)
        self.sinks = [x for x in graph if x in self.whole and self.is_sink(x)]
        self.written = [x for x in self.sinks if links[x].output is not None]
        self.computed = [x for x in self.tiles if not x.is_free]

    def is_sink(self, x: Node) -> bool:
        """Whether the whole of it would come out of a loop over the tiles."""
        return x in self.links and not x.is_free

    def takes_tile(self, x: Node, i: int) -> bool:
        """Whether that input of x is made in the same loop."""
        dim, made = self.links[x].inputs.get(i), self.links.get(x.inputs[i])
        return (
            dim is not None and bool(made and made.output == dim) and x.inputs[i] not in self.kept
        )

    def passes(self) -> dict[Node, int]:
        """How many passes over the tiles come before the whole of each node can be had."""
        tiled, whole = {}, collections.defaultdict(int)
        for x in self.graph:
            if x in self.links:
                inputs = enumerate(x.inputs)
                tiled[x] = max((tiled if self.takes_tile(x, i) else whole)[y] for i, y in inputs)
            waits = max((whole[y] for y in x.inputs), default=0)
            whole[x] = tiled[x] + 1 if self.is_sink(x) else waits
        return whole
