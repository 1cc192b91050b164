"""Builds the loops over the tiles. The last tile overlaps the one before, or is padded in slots."""

from dataclasses import dataclass, field
from typing import Any

from jaxgd.fastpaths.simd.graph import control, nodes
from jaxgd.fastpaths.simd.graph.nodes import INDEX, Node, Subscript, apply, constant
from jaxgd.fastpaths.simd.tiling.axes import Uses

_FAN_IN = 64  # tiles that one total adds up, before it is itself added to the next


@dataclass(frozen=True)
class Tiling:
    uses: Uses
    length: int  # of the axis
    height: int  # of a tile, in each slot
    slots: int
    _new: dict[Node, Node] = field(default_factory=dict)  # for each whole node, its replacement

    @property
    def count(self) -> int:
        return -(-self.length // (self.height * self.slots))

    def outputs(self, depth: int) -> list[Node]:
        uses, new, passes = self.uses, self._new, self.uses.passes()
        for turn in range(max(passes[x] for x in uses.outputs) + 1):
            if sinks := [x for x in uses.sinks if passes[x] == turn]:
                new.update(zip(sinks, self._pass(sinks, depth), strict=True))
            for x in (
                x for x in uses.graph if passes[x] == turn and x in uses.whole and x not in new
            ):
                inputs = tuple(new.get(y, y) for y in x.inputs)
                remade = x.op, inputs, x.params, x.shape, x.dtype, x.varying
                new[x] = x if inputs == x.inputs else nodes.node(*remade)
        return [new[x] for x in uses.outputs]

    def _pass(self, sinks: list[Node], depth: int) -> list[Node]:
        """The totals are nested, as in pairwise summation, so that a long sum keeps its digits."""
        sums = {i: x.params[0] for i, x in enumerate(sinks) if self.uses.links[x].output is None}
        empty = [self._empty(sums.get(i, "add"), x) for i, x in enumerate(sinks)]

        def over(first: Node, span: int, totals: list[Node], depth: int) -> list[Node]:
            """Adds to the totals the `span` tiles from `first` on, or as many as there are."""
            if span == 1:
                return self._tile(first, sinks, totals)
            each = 1
            while each * _FAN_IN < span:
                each *= _FAN_IN
            nested = sums if each > 1 else {}

            def step(given: list[Node]) -> list[Node]:
                number, *old = given
                fresh = [empty[i] if i in nested else total for i, total in enumerate(old)]
                parts = over(
                    apply("add", first, apply("mul", number, each)), each, fresh, depth + 1
                )
                return [
                    apply(nested[i], old[i], x) if i in nested else x for i, x in enumerate(parts)
                ]

            left = apply("div", apply("sub", self.count + each - 1, first), each)
            return control.fori_loop(depth + 1, apply("min", left, -(-span // each)), step, totals)

        totals = over(constant(0, INDEX), self.count, empty, depth)
        for i, combiner in sums.items():
            total = nodes.across_slots(combiner, totals[i]) if self.slots > 1 else totals[i]
            initial = self._new[sinks[i].inputs[0]]
            is_empty = nodes.value_of(initial) == nodes.identity(combiner, total.dtype)
            totals[i] = total if is_empty else apply(combiner, initial, total)
        return totals

    def _empty(self, combiner: str, like: Node) -> Node:
        value = constant(nodes.identity(combiner, like.dtype), like.dtype)
        return nodes.node(
            "view", [value], (), like.shape, like.dtype, like.varying or self.slots > 1
        )

    def _tile(self, number: Node, sinks: list[Node], totals: list[Node]) -> list[Node]:
        """The totals after one more tile."""
        uses, due = self.uses, apply("mul", number, self.height * self.slots)
        first = due if self.slots > 1 else apply("min", due, self.length - self.height)
        wanted, tiles = set(sinks), dict[Node, Node]()

        def operand(x: Node, i: int) -> Node:
            y, dim = x.inputs[i], uses.links[x].inputs.get(i)
            if uses.takes_tile(x, i):
                return tiles[y]
            return self._new[y] if dim is None else self._slice(self._new[y], dim, number, first)

        def added(x: Node, total: Node) -> Node:
            if (dim := uses.links[x].output) is not None:
                return nodes.scatter("set", total, tiles[x], _same(x), {dim: first})
            inputs, params = [total, *(operand(x, i) for i in range(1, len(x.inputs)))], x.params
            if self.length % (self.height * self.slots):
                edge = apply("sub", due if self.slots == 1 else self.length, first)
                inputs, params = self._only_new(x, inputs, edge)
            return nodes.node(x.op, inputs, params, x.shape, x.dtype)

        for x in (x for x in reversed(uses.graph) if x in wanted):
            wanted.update(y for i, y in enumerate(x.inputs) if uses.takes_tile(x, i))
        for x in uses.graph:
            if x in wanted and (dim := uses.links[x].output) is not None:
                inputs, shape = (
                    (operand(x, i) for i in range(len(x.inputs))),
                    _cut(x, dim, self.height),
                )
                tiles[x] = nodes.node(x.op, inputs, x.params, shape, x.dtype, x.varying or None)
        return [*map(added, sinks, totals)]

    def _only_new(self, x: Node, inputs: list[Node], edge: Node) -> tuple[list[Node], Any]:
        """A sum's inputs and parameters, without the overlap before `edge` or the padding after."""
        (combiner, partial_dim), dim = x.params, self.uses.links[x].inputs[2]
        if x.op == "contract" and self.slots == 1 and x.shape and partial_dim is None:
            return [inputs[0], edge, *inputs[2:]], (combiner, dim)
        # In 32 bits, the mask's vectors match those of the terms.
        rows, edge = (
            nodes.convert(y, "i4") for y in (self._rows(self.height), apply("min", edge, 2**30))
        )
        is_new = nodes.compare("ge" if self.slots == 1 else "lt", rows, edge)
        blank = nodes.identity(combiner, x.dtype)
        for i in range(2, len(inputs) if x.op == "contract" else 3):
            if blank or self.slots == 1 or x.op == "scatter" or not self._is_padded(x, i):
                inputs[i] = _masked(is_new, inputs[i], dim, blank)
        return inputs, x.params

    def _is_padded(self, x: Node, i: int) -> bool:
        """Whether that input is a view of a whole array, and so is padded with zeros."""
        y = x.inputs[i]
        if self.uses.takes_tile(x, i):
            return y.op == "view" and len(y.inputs) == 1 and self._is_padded(y, 0)
        return not nodes.is_broadcast(y, self.uses.links[x].inputs[i])

    def _rows(self, count: int) -> Node:
        """The first so many of each slot."""
        rows = apply("mul", nodes.iota((count,), 0), self.slots)
        slot = nodes.node("slot", (), None, (), INDEX, True)
        return apply("add", rows, slot) if self.slots > 1 else rows

    def _slice(self, x: Node, dim: int, number: Node, first: Node) -> Node:
        shape = _cut(x, dim, self.height)
        others = [Subscript(None) if axis.dim == dim else axis for axis in _same(x)]
        if nodes.is_broadcast(x, dim):
            return nodes.view(x, shape, others)
        if self.slots == 1:
            return nodes.view(x, shape, _same(x), {dim: first})
        # Dealt out to the slots once, and not at each step, unless it changes from step to step.
        dealt, rows = _cut(x, dim, self.count * self.height), self._rows(self.count * self.height)
        clamped = nodes.broadcast(apply("min", rows, self.length - 1), dealt, [dim])
        packed = nodes.view(x, dealt, others, {dim: clamped})
        if self.length % (self.height * self.slots):
            packed = _masked(nodes.compare("lt", rows, self.length), packed, dim, 0)
        return nodes.view(packed, shape, _same(x), {dim: apply("mul", number, self.height)})


def _same(x: Node) -> list[Subscript]:
    return [*map(Subscript, range(len(x.shape)))]


def _cut(x: Node, dim: int, length: int) -> nodes.Shape:
    return (*x.shape[:dim], length, *x.shape[dim + 1 :])


def _masked(keep: Node, x: Node, dim: int, blank: Any) -> Node:
    """`keep` runs along `dim`. A factor is masked before it is broadcast."""
    if x.op == "view" and len(x.inputs) == 1 and Subscript(dim) in x.params:
        inner = x.params.index(Subscript(dim))
        if x.inputs[0].shape[inner] == x.shape[dim]:
            return nodes.view(_masked(keep, x.inputs[0], inner, blank), x.shape, x.params)
    return apply("select", nodes.broadcast(keep, x.shape, [dim]), x, blank)
