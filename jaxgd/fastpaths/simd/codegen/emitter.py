"""Writes the code for a body: a loop nest for each node that is stored."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgd.fastpaths.simd.codegen.blocking import blocking
from jaxgd.fastpaths.simd.codegen.code import Code, Value
from jaxgd.fastpaths.simd.codegen.contractions import Contraction
from jaxgd.fastpaths.simd.codegen.fusion import Fusion
from jaxgd.fastpaths.simd.codegen.maps import COSTLY, MAPS, mapped
from jaxgd.fastpaths.simd.codegen.memory import Buffer, Index, Scratch, runs
from jaxgd.fastpaths.simd.graph import nodes
from jaxgd.fastpaths.simd.graph.control import Body
from jaxgd.fastpaths.simd.graph.nodes import Node

Held = Buffer | Value  # a single entry stays in a register
_INTERLEAVED = 4


class Machine(NamedTuple):
    code: Code
    scratch: Scratch
    width: int
    registers: int


class Emitter:
    """For one body. It may overwrite the `writable` buffers among its arguments."""

    def __init__(
        self, machine: Machine, body: Body, arguments: Sequence[Held], writable: Sequence[Held] = ()
    ) -> None:
        self.machine, self.code, self.fusion = machine, machine.code, Fusion(body)
        self.held: dict[Node, Held] = {}
        self.owned: set[Buffer] = set()
        self.writable = set(writable)
        for x, given in zip(body.inputs, arguments, strict=True):
            self._bind(x, given)
        for self.now, x in enumerate(self.fusion.steps):  # noqa: B020
            if x.op != "result":
                getattr(self, f"_{x.op}", self._fill)(x)
            for old in [y for y in self.held if self.fusion.expiry.get(y, 0) <= self.now]:
                if (held := self.held.pop(old)) in self.owned and held not in self.held.values():
                    self._release(held)
        self.outputs = [self._whole(x) for x in body.outputs]

    def finish(self, targets: Sequence[Buffer]) -> None:
        """Moves the outputs, all at once, and frees the rest."""
        moves = [pair for pair in zip(self.outputs, targets, strict=True) if pair[0] is not pair[1]]
        overwritten = {target for _, target in moves}
        saved: dict[Held, Buffer] = {
            old: self._allocate(old) for old, _ in moves if old in overwritten
        }
        for source, target in [*saved.items(), *((saved.get(old, old), new) for old, new in moves)]:
            if isinstance(source, Buffer):
                source.copy_to(target)
            else:
                target.store([Index()] * len(target.shape), source)
        for buffer in sorted(self.owned, key=lambda buffer: buffer.offset):
            self._release(buffer)

    def read(self, x: Node, index: Sequence[Index], known: dict[Any, Value] | None = None) -> Value:
        if isinstance(held := self.held.get(x), Buffer):
            return held.load(index)
        known = {} if known is None else known
        if held is None and (held := known.get(key := (x, *index))) is None:
            held = known[key] = self._computed(x, index, known)
        return held

    def _computed(self, x: Node, index: Sequence[Index], known: dict[Any, Value]) -> Value:
        code = self.code
        if x.op == "constant":
            return code.constant(nodes.value_of(x), x.dtype)
        if x.op == "iota":
            return index[0].value(code)
        if x.op == "slot":
            return code.ramp(1, self.machine.width)
        if x.op == "view":
            return self.read(x.inputs[0], self._mapped(x.params, x.inputs[1:], index, known), known)
        if x.op == "reshape":
            return self.read(x.inputs[0], _reshaped(code, index, x.shape, x.inputs[0].shape), known)
        operands = [self.read(y, index, known) for y in x.inputs]
        if x.op == "across":
            value = code.widened(operands[0], 1, self.machine.width)
            return code.folded(value, MAPS[x.params], runs=False)
        return mapped(x.params, x.dtype, *operands)

    def _mapped(self, axes: Any, offsets: Any, index: Sequence[Index], known: Any) -> list[Index]:
        moves, places = (Index.of(self.read(y, index, known)) for y in offsets), []
        for dim, start, stride, dynamic in axes:
            place = Index(start) if dim is None else Index(start).plus(index[dim], stride)
            places.append(place.plus(next(moves)) if dynamic else place)
        return places

    def _fill(self, x: Node) -> None:
        if x.size == 1:
            self.held[x] = self._computed(x, [Index()] * len(x.shape), {})
            return
        reads = [*self.fusion.behind(*x.inputs)] if x.op == "map" else []
        # An argument's place is where a loop wants its new value, so that comes first.
        spent = sorted(self._spent(reads), key=lambda y: (self.held[y] in self.owned, y.serial))
        out = next((self.held[y] for y in spent if self._suits(y, x)), None) or self._allocate(x)
        self._write(x, out, self._run(x, [x, *(y for y, _ in reads if y in self.fusion.fused)]))
        self.held[x] = out

    def _write(self, x: Node, out: Any, run: int = 1) -> None:
        """`x` may be the step that is being written, which is not held yet."""
        for index in runs(self.code, x.shape, run):
            out.store(index, self.read(x, index))

    def _run(self, x: Node, computed: Sequence[Node]) -> int:
        """How many entries to take at once."""
        if x.op == "across":
            return 1
        if not x.varying:
            return self.machine.width
        if not any(y.op == "map" and y.params in COSTLY for y in computed):
            return 1
        return 3 if x.shape[-1] % _INTERLEAVED and not x.shape[-1] % 3 else _INTERLEAVED

    def _contract(self, x: Node) -> None:
        initial, *others = x.inputs
        out = self._inherited(initial, others, x) or self._allocate(x)
        computed = [y for y, _ in self.fusion.behind(*others) if y in self.fusion.fused]
        fused = not all(y.is_free for y in computed)
        run = _INTERLEAVED if x.varying else self.machine.width
        Contraction(
            x, out, self.read, blocking(x, out.slots, self.machine.registers, run, fused)
        ).write()
        self._bind(x, out)

    def _scatter(self, x: Node) -> None:
        (combiner, axes), (_, updates, valid, *offsets) = x.params, x.inputs
        out = self._copied(x, 0, x)
        last = len(updates.shape) - 1
        is_row = axes and axes[-1].dim == last and all(nodes.is_broadcast(y, last) for y in offsets)
        for index in runs(
            self.code, updates.shape, self.machine.width if is_row and not x.varying else 1
        ):
            place = self._mapped(axes, offsets, index, known := {})
            old = out.load(place)
            new = MAPS[combiner](old, self.read(updates, index, known))
            out.store(
                place,
                new if nodes.value_of(valid) else self.read(valid, index, known).select(new, old),
            )
        self._bind(x, out)

    def _while(self, x: Node) -> None:
        code, (test, step) = self.code, x.params
        count = len(step.outputs)
        carry = [self._copied(x, i, like) for i, like in enumerate(step.inputs[:count])]
        arguments = [*carry, *map(self._whole, x.inputs[count:])]
        head, body, after = code.label(), code.label(), code.label()
        code.enter(head)
        with code.scope():
            tester = Emitter(self.machine, test, arguments)
            code.enter(body, f"br {tester.outputs.pop()}, label %{body}, label %{after}")
            tester.finish([])
            Emitter(self.machine, step, arguments, carry).finish(carry)
        code.enter(after, f"br label %{head}")
        self._bind_results(x, carry)

    def _switch(self, x: Node) -> None:
        index, *operands = x.inputs
        arguments, choice = [*map(self._whole, operands)], self.read(index, [])
        spent = {
            i: self._inherited(y, operands[:i] + operands[i + 1 :], y)
            for i, y in enumerate(operands)
        }
        writable, targets = [buffer for buffer in spent.values() if buffer], []
        for cases in zip(*(body.outputs for body in x.params), strict=True):
            passed = (spent[x.params[0].inputs.index(y)] for y in cases if y in x.params[0].inputs)
            reused = next((buffer for buffer in passed if buffer and buffer not in targets), None)
            targets.append(reused or self._allocate(cases[0]))
        for number, body in enumerate(x.params):
            with self.code.only_if(choice.equals(number)):
                Emitter(self.machine, body, arguments, writable).finish(targets)
        self._bind_results(x, targets)

    def _bind_results(self, x: Node, buffers: Sequence[Buffer]) -> None:
        wanted = {result.params: result for result in self.fusion.results[x]}
        for i, buffer in enumerate(buffers):
            if i in wanted:
                self._bind(wanted[i], buffer)
            elif buffer in self.owned and buffer not in self.held.values():
                self._release(buffer)

    def _bind(self, x: Node, held: Held) -> None:
        single = isinstance(held, Buffer) and x.size == 1
        self.held[x] = held.load([Index()] * len(x.shape)) if single else held  # pyright: ignore

    def _whole(self, x: Node) -> Held:
        return self.held.get(x) or self.read(x, [])

    def _copied(self, x: Node, position: int, like: Node) -> Buffer:
        """That input of x, in a buffer that may be overwritten."""
        source, others = x.inputs[position], x.inputs[:position] + x.inputs[position + 1 :]
        if out := self._inherited(source, others, like):
            return out
        out = self._allocate(like)
        if isinstance(held := self.held.get(source), Buffer):
            held.copy_to(out)
        else:
            self._write(source, out, 1 if like.varying else self.machine.width)
        return out

    def _inherited(self, x: Node, others: Sequence[Node], like: Node) -> Any:
        """The buffer of x, if this step is its last reader, and does not read it as `others`."""
        if not (self._spent([(x, True)]) and self._suits(x, like)):
            return None
        return None if any(y is x for y, _ in self.fusion.behind(*others)) else self.held[x]

    def _spent(self, reads: Sequence[tuple[Node, bool]]) -> set[Node]:
        """Those that this step may overwrite as it reads them."""
        last = {
            y
            for y, _ in reads
            if self.held.get(y) in self.writable and self.fusion.expiry[y] <= self.now
        }
        return last - {y for y, aligned in reads if not aligned}

    def _suits(self, x: Node, like: Node) -> bool:
        return (x.shape, x.dtype, x.varying) == (like.shape, like.dtype, like.varying)

    def _allocate(self, like: Any) -> Buffer:
        slots = (
            like.slots if isinstance(like, Buffer) else self.machine.width if like.varying else 1
        )
        buffer = self.machine.scratch.allocate(like.shape, like.dtype, slots)
        self.owned.add(buffer)
        self.writable.add(buffer)
        return buffer

    def _release(self, buffer: Any) -> None:
        self.owned.remove(buffer)
        self.machine.scratch.release(buffer)


def _reshaped(
    code: Code, index: Sequence[Index], new: nodes.Shape, old: nodes.Shape
) -> list[Index]:
    same = 0
    while new[same] == old[same]:
        same += 1
    pairs = zip(index[same:], new[same:], strict=True)
    flat = functools.reduce(lambda total, pair: pair[0].plus(total, pair[1]), pairs, Index())
    if len(old) == same + 1:
        return [*index[:same], flat]
    number = flat.value(code).cast("", "u8")
    rest = (number / math.prod(old[d + 1 :]) % old[d] for d in range(same, len(old)))
    return [*index[:same], *(Index.of(value.cast("", nodes.INDEX)) for value in rest)]
