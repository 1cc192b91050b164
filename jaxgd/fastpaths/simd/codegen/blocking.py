"""Chooses how a product or a reduction is cut into blocks, and which axis goes in runs."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxgd.fastpaths.simd.graph.nodes import Node, is_broadcast

_IN_FLIGHT = 8  # multiply-adds that a core needs at once


class Blocking(NamedTuple):
    order: list[int]  # of the result's axes, from the outermost loop
    sizes: dict[int, int]  # of a block, in runs
    runs: list[int]  # the entries taken at once, along each axis: the summed ones come last


def blocking(x: Node, slots: int, registers: int, run: int, fused: bool) -> Blocking:
    """The code of a `fused` factor is not repeated for a block."""
    factors, kept, runs = x.inputs[2:], len(x.shape), [1] * len(x.inputs[2].shape)
    along = None if x.varying and kept else _contiguous(x, run)
    if along is not None and along != x.params[1]:
        # A run that divides the axis needs no code for the rest.
        even = (k for k in range(run, 1, -1) if x.varying and factors[0].shape[along] % k == 0)
        runs[along] = next(even, run)

    def streamed(dim: int) -> int:
        """What is read again for each block along the other axes, if this one is innermost."""
        return sum(_entries(f) * slots**f.varying for f in factors if not is_broadcast(f, dim))

    lengths = [-(-n // run) for n, run in zip(x.shape, runs, strict=False)]
    dims = [] if fused else sorted(range(kept), key=lambda d: -lengths[d])[:2]
    varies = tuple(tuple(not is_broadcast(f, d) for d in dims) for f in factors)
    sizes = _best_block(tuple(lengths[d] for d in dims), varies, registers)
    order = sorted(range(kept), key=streamed, reverse=True)
    return Blocking(order, dict(zip(dims, sizes, strict=True)), runs)


def _contiguous(x: Node, run: int) -> int | None:
    """The axis to take in runs: one that wastes little on strided reads and short runs."""
    space, factors = x.inputs[2].shape, x.inputs[2:]

    def is_strided(factor: Node, dim: int) -> bool:
        while factor.op == "view" and not is_broadcast(factor, dim):
            if not factor.params or factor.params[-1].dim != dim:
                return True
            factor, dim = factor.inputs[0], len(factor.params) - 1
        return not is_broadcast(factor, dim) and dim + 1 < len(factor.shape)

    def time(dim: int | None) -> float:
        if dim is None:
            return 1
        reads = sum(_entries(f) for f in factors if is_strided(f, dim)) / math.prod(space)
        # Of a sum, the run is folded. Of a result, it may be stored apart.
        ends = (dim + 1 != len(x.shape)) * x.size / math.prod(space) * 4
        return -(-space[dim] // run) / space[dim] + min(1, 4 * reads) + ends

    last = [len(space) - 1] * (space[-1] >= run)
    return min([*last, *range(len(x.shape)), None], key=time)


def _entries(x: Node) -> int:
    return math.prod(n for d, n in enumerate(x.shape) if not is_broadcast(x, d))


@functools.lru_cache(maxsize=1024)
def _best_block(
    lengths: tuple[int, ...], varies: tuple[tuple[bool, ...], ...], registers: int
) -> tuple[int, ...]:
    """`varies`: for each factor, whether it does along each of these axes."""

    def loads(sizes: Sequence[int]) -> list[int]:
        return [math.prod(itertools.compress(sizes, own)) for own in varies]

    def time(sizes: tuple[int, ...]) -> float:
        pairs, total = zip(lengths, sizes, strict=True), 0.0
        pieces = [[(n // size, size), (1, n % size)][: 1 + bool(n % size)] for n, size in pairs]
        for block in itertools.product(*pieces):
            own = [size for _, size in block]
            each = max(math.prod(own), sum(loads(own)), _IN_FLIGHT) + sum(loads(own)) / 4 + 1
            total += each * math.prod(count for count, _ in block)
        return total * (1 + 0.01 * math.prod(map(len, pieces)))  # each kind of block is compiled

    def fits(sizes: tuple[int, ...]) -> bool:  # LLVM spills unless a register is spare
        return math.prod(sizes) + min(loads(sizes)) * (len(varies) - 1) < registers - 1

    choices = itertools.product(*(range(1, min(n, registers) + 1) for n in lengths))
    return min(filter(fits, choices), key=time)
