"""Products and reductions. A block of the result stays in registers while its terms go by."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxgd.fastpaths.simd.codegen.blocking import Blocking
from jaxgd.fastpaths.simd.codegen.code import Value, Variable
from jaxgd.fastpaths.simd.codegen.maps import MAPS
from jaxgd.fastpaths.simd.codegen.memory import Buffer, Index, blocks, run_from
from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.nodes import Node

_LONGEST_CHAIN = 64  # of additions, beyond which a sum is made of partial sums
Block = list[tuple[list[Index], int]]  # the index of each entry or run of entries, and its length


class Contraction(NamedTuple):
    x: Node
    out: Buffer
    read: Callable[[Node, Sequence[Index]], Value]
    blocking: Blocking

    def write(self) -> None:
        combiner, initial = self.x.params[0], self.x.inputs[0]
        for block in self._blocks(self.blocking.order, {}):
            for (place, _), total in zip(block, self._totals(block, []), strict=True):
                if self.blocking.runs[-1] > 1:
                    total = self.out.code.folded(total, MAPS[combiner], runs=True)
                if nodes.value_of(initial) != nodes.identity(combiner, self.x.dtype):
                    total = MAPS[combiner](self.read(initial, place), total)
                self.out.store(place, total)

    def _blocks(self, order: list[int], chosen: dict[int, Any]) -> Iterator[Block]:
        if not order:
            # In this order, the fewest factors have to stay in registers.
            dims = sorted(chosen, key=lambda d: -len(chosen[d]))
            places = itertools.product(*(chosen[d] for d in dims))
            places = [[own[dims.index(d)] for d in sorted(dims)] for own in places]
            yield [([i for i, _ in own], math.prod(n for _, n in own)) for own in places]
            return
        code, dim = self.out.code, order[0]
        run = self.blocking.runs[dim]
        for start, size in blocks(code, self.x.shape[dim], self.blocking.sizes.get(dim, 1) * run):
            runs = [(start.plus(Index(i)), min(run, size - i)) for i in range(0, size, run)]
            own = [(run_from(code, first, count), count) for first, count in runs]
            yield from self._blocks(order[1:], chosen | {dim: own})

    def _totals(
        self, block: Block, inner: list[Index], bounds: Any = None, initial: Any = None
    ) -> list[Value]:
        """Over the summed axes that `inner` leaves, or within the `bounds` of the next."""
        x, code, runs = self.x, self.out.code, self.blocking.runs
        (combiner, partial_dim), dim = x.params, len(x.shape) + len(inner)
        length, stride = x.inputs[2].shape[dim], runs[dim]
        end = length - length % stride
        low, high = bounds or (self.read(x.inputs[1], []) if dim == partial_dim else 0, end)
        chain = _LONGEST_CHAIN * (4 if x.shape else 1)  # a block would spill its partial sums
        if split := not bounds and end > chain * stride:
            stride *= max(chain // 2, math.isqrt(end // stride))
        neutral = code.constant(nodes.identity(combiner, x.dtype), x.dtype)
        empty = (code.widened(neutral, runs[-1] * n, self.out.slots) for _, n in block)
        sums = [*map(Variable, initial or empty)]
        with code.loop(low, high, stride) as k:
            before = [total.get() for total in sums]
            if split:
                parts = self._totals(block, inner, (k, (k + stride).call("smin", high)))
                after = [*map(MAPS[combiner], before, parts)]
            elif dim + 1 < len(runs) and math.prod(x.inputs[2].shape[dim:]) <= chain:
                after = self._totals(block, [*inner, Index.of(k)], initial=before)
            elif dim + 1 < len(runs):
                after = [*map(MAPS[combiner], before, self._totals(block, [*inner, Index.of(k)]))]
            else:
                after = self._added(before, block, [*inner, run_from(code, Index.of(k), stride)])
            for total, value in zip(sums, after, strict=True):
                total.set(value)
        totals = [total.get() for total in sums]
        if bounds or end == length:
            return totals
        first = length - runs[dim]  # of the last run, which overlaps the one before it
        after = self._added(totals, block, [*inner, run_from(code, Index(first), runs[dim])])
        return [*map((code.ramp(runs[dim]) >= end - first).select, after, totals)]

    def _added(self, totals: list[Value], block: Block, inner: list[Index]) -> list[Value]:
        def added(total: Value, place: list[Index]) -> Value:
            terms = [self.read(factor, [*place, *inner]) for factor in self.x.inputs[2:]]
            if len(terms) == 2 and self.x.dtype.kind == "f":
                return terms[0].call("fma", terms[1], total)
            return MAPS[self.x.params[0]](total, functools.reduce(MAPS["mul"], terms))

        return [*map(added, totals, (place for place, _ in block))]
