"""Chooses the axes to tile, and the height of their tiles."""

from dataclasses import dataclass

from jaxgd.core.tuning import tuning
from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.nodes import Node
from jaxgd.fastpaths.simd.tiling.axes import Link, Uses, summed_axes
from jaxgd.fastpaths.simd.tiling.passes import Tiling

_MOST_AXES = 4


@dataclass(frozen=True)
class Tiler:
    width: int  # of a vector
    slots: int  # that share out an axis: all of them, or one

    def __call__(self, outputs: list[Node], depth: int) -> list[Node]:
        """The same results, of a body at this depth."""
        for _ in range(_MOST_AXES):
            graph = nodes.ordered(outputs, lambda x: x.op == "result" and x.depth < depth)
            long = [a for a in summed_axes(graph) if next(iter(a.values())).length >= self.width]
            best = max(
                (self._tiling(graph, outputs, a, depth) for a in long), key=_gain, default=None
            )
            if best is None or _gain(best) <= 0:
                break
            outputs = best.outputs(depth)
        return outputs

    def _tiling(
        self, graph: list[Node], outputs: list[Node], links: dict[Node, Link], depth: int
    ) -> Tiling:
        length, most = next(iter(links.values())).length, tuning().hoisted_values * (depth > 1)
        links = {x: link for x, link in links.items() if x.depth or x.is_free or x.size > most}
        uses = Uses(graph, outputs, links, set())
        # Where tiles are written out, so are products no larger, which saves computing them again.
        largest = max((x.size for x in uses.written), default=0)
        if kept := {x for x in uses.tiles if x.op == "contract" and x.size <= largest}:
            uses = Uses(graph, outputs, links, kept)
        widest = max((x.size for x in uses.computed), default=0) // length
        return Tiling(uses, length, self._height(-(-length // self.slots), widest), self.slots)

    def _height(self, length: int, widest: int) -> int:
        """The entries of a tile in each slot. Where it can, it divides the axis evenly."""
        fewest, most = tuning().tile_rows
        most = max(fewest, min(most, tuning().tile_values // max(1, widest * self.width)))

        def time(height: int) -> float:
            return -(-length // height) * (height + 2) * (1.05 if length % height else 1)

        return length if length <= most else min(range(most - most % 4, most // 2, -4), key=time)


def _gain(tiling: Tiling) -> float:
    """Roughly: the work that goes into the slots, or else the entries that stay in the cache."""
    uses = tiling.uses
    if tiling.slots == 1:
        computed, passes = sum(x.size for x in uses.computed), uses.passes()
        # Each further pass computes the tiles again, which pays only for arrays that are large.
        repeats = max((passes[x] for x in uses.sinks), default=1) - 1
        if computed < repeats * tuning().recomputed_values:
            return 0
        return (computed - 4 * sum(x.size for x in uses.written)) * (tiling.count > 1)
    if uses.written or any(x.varying for x in uses.links):  # then the slots hold another axis
        return 0
    work = sum(max(y.size for y in (x, *x.inputs[1:])) for x in (*uses.computed, *uses.sinks))
    return work - 2 * tiling.slots * sum(x.size for x in uses.sinks)
