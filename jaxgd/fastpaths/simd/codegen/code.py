"""Writes LLVM's text form, which is far quicker to make than llvmlite's objects."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.fastpaths.simd.graph.nodes import BOOL, INDEX

_FLOATS = {4: "float", 8: "double"}


def scalar_type(dtype: Any) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _binary(real: str | None, signed: str, unsigned: str | None = None) -> Any:
    def operator(x: "Value", y: Any) -> "Value":
        x, y = x.code.alike(x, y)
        name = {"f": real, "i": signed}.get(x.dtype.kind, unsigned or signed)
        return x.code.emit(f"{name} {x}, {y.name}", x, BOOL if "cmp" in str(name) else x.dtype)

    return operator


@dataclass(eq=False, slots=True)
class Value:
    """`run` consecutive entries of an array, each in so many `slots`, as one vector.

    Operators are IEEE's, and are never fused or reordered.
    """

    code: "Code"
    name: str
    dtype: Any
    run: int = 1
    slots: int = 1

    @property
    def length(self) -> int:
        return self.run * self.slots

    @property
    def type(self) -> str:
        scalar = scalar_type(self.dtype)
        return scalar if self.length == 1 else f"<{self.length} x {scalar}>"

    @property
    def suffix(self) -> str:
        """As an intrinsic's name has it."""
        own = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else scalar_type(self.dtype)
        return own if self.length == 1 else f"v{self.length}{own}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def of(self, dtype: Any) -> "Value":
        """The same shape, for its type alone."""
        return Value(self.code, "poison", np.dtype(dtype), self.run, self.slots)

    def cast(self, instruction: str, dtype: Any) -> "Value":
        like = self.of(dtype)
        same = like.type == self.type
        return (
            Value(self.code, self.name, like.dtype, self.run, self.slots)
            if same
            else self.code.emit(f"{instruction} {self} to {like.type}", like)
        )

    def call(self, intrinsic: str, *others: Any) -> "Value":
        x, *rest = self.code.alike(self, *others)
        return self.code.call(f"llvm.{intrinsic}.{x.suffix}", x, x, *rest)

    def select(self, if_true: Any, if_false: Any) -> "Value":
        test, x, y = self.code.alike(self, if_true, if_false)
        return self.code.emit(f"select {test}, {x}, {y}", x)

    def equals(self, other: Any) -> "Value":
        return _EQUAL(self, other)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__ = _binary("fsub", "sub")
    __truediv__ = _binary("fdiv", "sdiv", "udiv")
    __mod__ = _binary("frem", "srem", "urem")
    __and__ = _binary(None, "and")
    __or__ = _binary(None, "or")
    __xor__ = _binary(None, "xor")
    __lshift__ = _binary(None, "shl")
    __rshift__ = _binary(None, "ashr", "lshr")
    __lt__ = _binary("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _binary("fcmp oge", "icmp sge", "icmp uge")

    def __rsub__(self, other: Any) -> "Value":
        return self.code.constant(other, self.dtype) - self

    def __neg__(self) -> "Value":
        return self.code.emit(f"fneg {self}", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.call("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)


_EQUAL = _binary("fcmp oeq", "icmp eq")


class Code:
    """One function. An instruction that an enclosing block has already is not written again."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: dict[str, str] = {}
        self.block = "start"
        self._known: dict[Any, str] = {}
        self._numbers = itertools.count()
        self._memory = 0  # changes whenever a load might give something new

    def text(self, signature: str) -> str:
        head = [*self.declarations.values(), f"define {signature} nounwind {{", "start:"]
        return "\n".join([*head, *self.allocations, *self.lines, "ret void", "}"])

    def named(self, text: str, reads: bool = False) -> str:
        key = (text, self._memory) if reads else text
        if (name := self._known.get(key)) is None:
            name = self._known[key] = f"%v{next(self._numbers)}"
            self.lines.append(f"{name} = {text}")
        return name

    def emit(self, text: str, like: Value, dtype: Any = None, reads: bool = False) -> Value:
        dtype = like.dtype if dtype is None else dtype
        return Value(self, self.named(text, reads), dtype, like.run, like.slots)

    def write(self, text: str) -> None:
        self.lines.append(text)
        self._memory += 1

    def call(self, name: str, result: Value | None, *arguments: Any, reads: bool = False) -> Any:
        """An argument is a value, or its type and name as text."""
        kind, texts = result.type if result else "void", [*map(str, arguments)]
        if name not in self.declarations:
            types = (t[: t.index(">") + 1] if t[0] == "<" else t.split()[0] for t in texts)
            self.declarations[name] = f"declare {kind} @{name}({', '.join(types)}) nounwind"
        text = f"call {kind} @{name}({', '.join(texts)})"
        return self.emit(text, result, reads=reads) if result else self.write(text)

    def constant(self, value: Any, dtype: Any = INDEX) -> Value:
        if dtype.kind == "f":
            name = "0x" + struct.pack(">d", dtype.type(value)).hex()
        else:
            half = 1 if dtype.kind == "b" else 2 ** (8 * dtype.itemsize - 1)
            name = str((int(value) + half) % (2 * half) - half)
        return Value(self, name, dtype)

    def ramp(self, run: int, slots: int = 1) -> Value:
        """The position of each entry in the vector."""
        entries = ", ".join(f"i64 {i}" for i in range(run * slots))
        return Value(self, f"<{entries}>" if run * slots > 1 else "0", INDEX, run, slots)

    def alike(self, *operands: Any) -> list[Value]:
        """As vectors of one shape. Numbers take the dtype of the last value."""
        given = [x for x in operands if type(x) is Value]
        run, slots = max(x.run for x in given), max(x.slots for x in given)
        values = (x if type(x) is Value else self.constant(x, given[-1].dtype) for x in operands)
        return [self.widened(x, run, slots) for x in values]

    def widened(self, x: Value, run: int, slots: int) -> Value:
        if (x.run, x.slots) == (run, slots):
            return x
        if x.length == 1 and x.name[0] != "%":
            return Value(self, f"splat ({x})", x.dtype, run, slots)
        places = (i % x.run * x.slots + j % x.slots for i in range(run) for j in range(slots))
        return self.shuffled(x, [*places], run, slots)

    def shuffled(self, x: Value, places: list[int], run: int, slots: int) -> Value:
        like, source = Value(self, "", x.dtype, run, slots), str(x)
        if len(places) == 1:
            return x if x.length == 1 else self.emit(f"extractelement {x}, i32 {places[0]}", like)
        kind = f"<{x.length} x {scalar_type(x.dtype)}>"
        if x.length == 1:
            source = f"{kind} {self.named(f'insertelement {kind} poison, {x}, i32 0')}"
        mask = f"<{', '.join(f'i32 {i}' for i in places)}>" if any(places) else "zeroinitializer"
        return self.emit(
            f"shufflevector {source}, {kind} poison, <{len(places)} x i32> {mask}", like
        )

    def joined(self, parts: list[Value]) -> Value:
        """Single entries, as a run."""
        whole, first = Value(self, "poison", parts[0].dtype, len(parts), parts[0].slots), parts[0]
        for i, part in enumerate(parts):
            if first.length == 1:
                whole = self.emit(f"insertelement {whole}, {part}, i32 {i}", whole)
            else:
                name = f"llvm.vector.insert.{whole.suffix}.{part.suffix}"
                whole = self.call(name, whole, whole, part, f"i64 {i * first.length}")
        return whole

    def folded(self, x: Value, combine: Callable[[Value, Value], Value], runs: bool) -> Value:
        """The `runs`, or else the slots, combined in pairs."""
        count, each = (x.run, x.slots) if runs else (x.slots, 1)

        def part(first: int, end: int) -> Value:
            shape = (end - first, each) if runs else (1, end - first)
            return self.shuffled(x, [*range(first * each, end * each)], *shape)

        if count == 1:
            return x
        half = count // 2
        total = self.folded(combine(part(0, half), part(half, 2 * half)), combine, runs)
        return combine(total, part(count - 1, count)) if count % 2 else total

    def allocated(self, kind: str) -> str:
        """A pointer to a variable, which LLVM keeps in a register if it can."""
        self.allocations.append(f"{(name := f'%v{next(self._numbers)}')} = alloca {kind}")
        return name

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str, branch: str | None = None) -> None:
        """Ends this block with a branch, by default to the new one."""
        self.write(f"{branch or f'br label %{label}'}\n{label}:")
        self.block = label

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    @contextlib.contextmanager
    def loop(self, first: Any, end: Any, stride: int = 1) -> Iterator[Any]:
        """It runs at least once."""
        if isinstance(first, int) and isinstance(end, int) and first + stride >= end:
            yield first
            return
        start = self.constant(first).name if isinstance(first, int) else first.name
        before, body, after = self.block, self.label(), self.label()
        self.enter(body)
        at, i = len(self.lines), Value(self, f"%{body}.i", INDEX)
        self.lines.append("")
        with self.scope():
            yield i
            following = self.emit(f"add nsw {i}, {stride}", i)
            goes_on = following < end
        self.lines[at] = (
            f"{i.name} = phi i64 [{start}, %{before}], [{following.name}, %{self.block}]"
        )
        self.enter(after, f"br {goes_on}, label %{body}, label %{after}")

    @contextlib.contextmanager
    def only_if(self, test: Value) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.enter(body, f"br {test}, label %{body}, label %{after}")
        with self.scope():
            yield
        self.enter(after)


class Variable:
    def __init__(self, first: Value) -> None:
        self.like, self.pointer = first, first.code.allocated(first.type)
        self.set(first)

    def get(self) -> Value:
        return self.like.code.emit(
            f"load {self.like.type}, ptr {self.pointer}", self.like, reads=True
        )

    def set(self, value: Value) -> None:
        code = value.code
        code.write(
            f"store {code.widened(value, self.like.run, self.like.slots)}, ptr {self.pointer}"
        )
