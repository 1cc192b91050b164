"""Decides which nodes of a body are stored, and until when. The others are fused into readers."""

import collections
from collections.abc import Iterator

from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.control import Body
from jaxgd.fastpaths.simd.graph.nodes import Node

_DEEPEST = 64  # of a chain of fused nodes, which is written by recursion


class Fusion:
    def __init__(self, body: Body) -> None:
        given = set(body.inputs)
        graph = nodes.ordered(body.outputs, given.__contains__)
        readers: dict[Node, set[Node | None]] = collections.defaultdict(set)
        repeated, depths = set(body.outputs), collections.Counter[Node]()
        self.fused: set[Node] = set()
        self.results: dict[Node, list[Node]] = collections.defaultdict(list)
        for x in body.outputs:
            readers[x].add(None)
        for x in reversed([x for x in graph if x not in given]):
            if x.op == "unsupported":
                raise UnsupportedError(x.params)
            if x.op == "result":
                self.results[x.inputs[0]].append(x)
            once = x.op in ("map", "view") and len(readers[x]) == 1 and x not in repeated
            once &= x.params != "barrier"
            if x.op == "constant" or (
                x.size > 1 and (x.is_free or (once and depths[x] < _DEEPEST))
            ):
                self.fused.add(x)
            for i, operand in enumerate(x.inputs):
                readers[operand] |= readers[x] if x in self.fused else {x}
                depths[operand] = max(depths[operand], (depths[x] + 1) * (x in self.fused))
                if _repeats(x, i) or (x in self.fused and x in repeated):
                    repeated.add(operand)
        self.steps = [x for x in graph if x not in given and x not in self.fused]
        places = {x: i for i, x in enumerate([*self.steps, None])}
        # The last step that reads each.
        self.expiry = {x: max(map(places.__getitem__, own)) for x, own in readers.items() if own}

    def behind(self, *operands: Node) -> Iterator[tuple[Node, bool]]:
        """All that reading them computes or loads, and whether that is at their own index."""
        seen, waiting = set(), [(x, True) for x in operands]
        while waiting:
            if (pair := waiting.pop()) not in seen:
                seen.add(pair)
                yield pair
                x, aligned = pair
                waiting += [(y, aligned and x.op == "map") for y in x.inputs if x in self.fused]


def _repeats(x: Node, i: int) -> bool:
    """Whether x may read an entry of that input more than once."""
    if x.op == "view":
        return i == 0 and (x.size > x.inputs[i].size or bool(x.inputs[1:]))
    return x.op in ("while", "switch")
