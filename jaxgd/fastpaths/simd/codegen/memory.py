"""Arrays in memory. The slots of an entry lie side by side, and a boolean takes 32 bits."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxgd.fastpaths.simd.codegen.code import Code, Value
from jaxgd.fastpaths.simd.graph.nodes import BOOL, Shape

LINE = 64  # bytes in a cache line
_MASK = np.dtype(np.int32)


class Index(NamedTuple):
    """`constant + Σ factor * value`. Kept apart, the constants end up in the addresses."""

    constant: int = 0
    terms: tuple[tuple[Value, int], ...] = ()

    @classmethod
    def of(cls, value: Any) -> "Index":
        return cls(value) if isinstance(value, int) else cls(0, ((value, 1),))

    def plus(self, other: "Index", factor: int = 1) -> "Index":
        terms = tuple((value, own * factor) for value, own in other.terms)
        return Index(self.constant + other.constant * factor, self.terms + terms)

    def value(self, code: Code) -> Value:
        return sum((value * factor for value, factor in self.terms), code.constant(self.constant))


def storage(dtype: Any) -> Any:
    return _MASK if dtype == BOOL else dtype


def dense(shape: Shape, entry: int) -> tuple[int, ...]:
    return tuple(entry * math.prod(shape[d + 1 :]) for d in range(len(shape)))


@dataclass(eq=False)
class Buffer:
    code: Code
    base: str  # a pointer
    offset: int
    shape: Shape
    dtype: Any
    slots: int
    strides: tuple[int, ...]  # in bytes

    @property
    def entry(self) -> int:
        return storage(self.dtype).itemsize * self.slots

    @property
    def bytes(self) -> int:
        return self.strides[0] * self.shape[0] if self.shape else self.entry

    def load(self, index: Sequence[Index]) -> Value:
        value = self._loaded(*self._place(index))
        return value < 0 if self.dtype == BOOL else value

    def store(self, index: Sequence[Index], value: Value) -> None:
        code, (pointer, spread) = self.code, self._place(index)
        run = max([1, *(term.run for term, _ in spread.terms)])
        value = code.widened(value.cast("sext", storage(self.dtype)), run, self.slots)
        if self._stride(spread) == self.entry:
            # Unless it is frozen, a select of the old entry becomes a masked store, which is slow.
            code.write(f"store {code.emit(f'freeze {value}', value)}, ptr {pointer}, align 1")
        else:
            name = f"llvm.masked.scatter.{value.suffix}.v{value.length}p0"
            code.call(name, None, value, *self._scattered(pointer, spread, value))

    def copy_to(self, target: "Buffer") -> None:
        if self.strides == target.strides and self.slots == target.slots and self.shape:
            pointers = (f"ptr {b._place([Index()] * len(b.shape))[0]}" for b in (target, self))
            self.code.call("llvm.memcpy.p0.p0.i64", None, *pointers, f"i64 {self.bytes}", "i1 0")
            return
        for index in runs(self.code, self.shape, 1):
            target.store(index, self.load(index))

    def _place(self, index: Sequence[Index]) -> tuple[str, Index]:
        """A pointer, and the part of the offset that differs within a vector."""
        whole, pointer = Index(self.offset), self.base
        for i, stride in zip(index, self.strides, strict=True):
            whole = whole.plus(i, stride)
        steps = [(value * factor).name for value, factor in whole.terms if value.length == 1]
        for step in filter(None, [*steps, whole.constant]):
            pointer = self.code.named(f"getelementptr i8, ptr {pointer}, i64 {step}")
        return pointer, Index(0, tuple(term for term in whole.terms if term[0].length > 1))

    def _stride(self, spread: Index) -> int | None:
        """Between the entries of a run, if that is all that differs."""
        if not spread.terms:
            return self.entry
        (value, factor), *others = spread.terms
        return factor if not others and value.name == self.code.ramp(value.run).name else None

    def _loaded(self, pointer: str, spread: Index) -> Value:
        code, stride = self.code, self._stride(spread)
        shapes = [(1, self.slots), *((value.run, value.slots) for value, _ in spread.terms)]
        like = Value(code, "poison", storage(self.dtype), *map(max, zip(*shapes, strict=True)))
        if stride == self.entry:
            return code.emit(f"load {like.type}, ptr {pointer}, align 1", like, reads=True)
        if stride is not None:
            places = (f"getelementptr i8, ptr {pointer}, i64 {i * stride}" for i in range(like.run))
            return code.joined([self._loaded(code.named(place), Index()) for place in places])
        name = f"llvm.masked.gather.{like.suffix}.v{like.length}p0"
        return code.call(name, like, *self._scattered(pointer, spread, like), like, reads=True)

    def _scattered(self, pointer: str, spread: Index, like: Value) -> list[str]:
        own = self.code.ramp(1, self.slots) * storage(self.dtype).itemsize
        offsets = self.code.widened(spread.value(self.code) + own, like.run, like.slots)
        pointers = self.code.named(f"getelementptr i8, ptr {pointer}, {offsets}")
        return [f"<{like.length} x ptr> {pointers}", "i32 1", f"<{like.length} x i1> splat (i1 1)"]


class Scratch:
    """One block of memory, whose parts are used again as soon as they are free."""

    def __init__(self, code: Code, base: str) -> None:
        self.code, self.base, self.bytes = code, base, 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def allocate(self, shape: Shape, dtype: Any, slots: int) -> Buffer:
        stride, strides = storage(dtype).itemsize * slots, []
        if math.prod(shape) == 1:
            pointer = self.code.allocated(Value(self.code, "", storage(dtype), 1, slots).type)
            return Buffer(self.code, pointer, 0, shape, dtype, slots, dense(shape, stride))
        for n in reversed(shape):
            # Rows that lie a large power of two apart would compete for a few sets of the cache.
            strides.insert(0, stride + LINE * (stride % (8 * LINE) == 0))
            stride = strides[0] * n
        if not (free := self._free[stride]):
            free.append(self.bytes)
            self.bytes += -(-stride // LINE) * LINE
        return Buffer(self.code, self.base, free.pop(), shape, dtype, slots, tuple(strides))

    def release(self, buffer: Buffer) -> None:
        if buffer.base == self.base:
            self._free[buffer.bytes].append(buffer.offset)


def runs(code: Code, shape: Shape, run: int) -> Iterator[list[Index]]:
    """The index of a run along the last axis, in a loop nest."""
    *outer, length = shape or (1,)
    with contextlib.ExitStack() as nest:
        index = [Index.of(nest.enter_context(code.loop(0, n))) for n in outer]
        for first, count in blocks(code, length, run):
            yield [*index, run_from(code, first, count)][: len(shape)]


def blocks(code: Code, length: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and the size of a block, in a loop over the whole ones, and then of the rest."""
    if whole := length - length % size:
        with code.loop(0, whole, size) as i:
            yield Index.of(i), size
    if length % size:
        yield Index(whole), length % size


def run_from(code: Code, first: Index, count: int) -> Index:
    return first.plus(Index.of(code.ramp(count))) if count > 1 else first
