"""Turns a jaxpr into a graph, with its calls inlined and each body tiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxgd.core.tracing import graphs
from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tracing.jaxprs import CALLS
from jaxgd.fastpaths.simd.graph import arithmetic, composites, control, indexing, nodes
from jaxgd.fastpaths.simd.graph.nodes import INDEX, Node, Subscript

_RULES = arithmetic.RULES | indexing.RULES
_DTYPES = {code: np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()}  # noqa: SIM905
_DTYPES = {dtype.name: dtype for dtype in _DTYPES.values()} | {"key<fry>": arithmetic.KEY}


def dtype_of(atom: Any) -> Any:
    if (dtype := _DTYPES.get(_name(graphs.dtype(atom)))) is None:
        raise UnsupportedError(f"an array of type {atom.aval}")
    return dtype


_name = functools.cache(str)


class Lowering:
    def __init__(self, tiled: Callable[[list[Node], int], list[Node]]) -> None:
        self.tiled = tiled
        self.arrays: dict[Node, np.ndarray] = {}  # constants, which the kernel takes as arguments

    def body(self, closed: Any, inputs: Sequence[Node], depth: int) -> list[Node]:
        return self.tiled(self._inline(closed, inputs, depth), depth)

    def _inline(self, closed: Any, inputs: Sequence[Node], depth: int) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = getattr(closed, "consts", ())
        known.update(zip(jaxpr.constvars, map(self._constant, jaxpr.constvars, constants)))  # noqa: B905

        def read(atom: Any) -> Node:
            return self._constant(atom, atom.val) if isinstance(atom, Literal) else known[atom]

        for eqn in graphs.needed(jaxpr.eqns, (), jaxpr.outvars):
            results = self._equation(eqn, [*map(read, eqn.invars)], depth)
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _constant(self, atom: Any, value: Any) -> Node:
        shape, dtype = graphs.shape(atom), dtype_of(atom)
        if dtype != graphs.dtype(atom):
            raise UnsupportedError("a constant key")
        if graphs.count(atom) <= 1:
            return nodes.constant(value if graphs.count(atom) else 0, dtype, shape)
        array = nodes.argument(nodes.long(shape), dtype, False, 0)
        self.arrays[array] = np.array(value, dtype, order="C")
        return nodes.reshape(array, shape)

    def _equation(self, eqn: JaxprEqn, operands: list[Node], depth: int) -> Sequence[Node]:
        name, params = eqn.primitive.name, eqn.params
        if name in CALLS:
            return self._inline(params.get("jaxpr") or params["call_jaxpr"], operands, depth)
        if name == "cond" and (known := nodes.value_of(operands[0])) is not None:
            return self._inline(params["branches"][int(known)], operands[1:], depth)
        if name == "cond":
            branches = [self._function(branch, [], depth + 1) for branch in params["branches"]]
            return control.switch(depth + 1, operands[0], branches, operands[1:])
        if name == "while":
            split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test = self._function(params["cond_jaxpr"], operands[:split], depth + 1)
            step = self._function(params["body_jaxpr"], operands[split:end], depth + 1)
            return control.while_loop(depth + 1, test, step, operands[end:])
        if name == "scan" and params["length"]:
            return self._scan(eqn, operands, depth + 1)
        try:
            dtypes = [*map(dtype_of, eqn.outvars)]
            if not any(map(graphs.count, eqn.outvars)):
                return [self._constant(atom, None) for atom in eqn.outvars]
            if name in composites.COMPOSITES:
                own = composites.stand_in(name, eqn.invars[0].aval, **params)
                return self._inline(own, operands, depth)
            if name not in _RULES or (name != "concatenate" and not all(x.size for x in operands)):
                raise UnsupportedError(name)
            params = {key: value for key, value in params.items() if key != "shape"}
            made = _RULES[name](graphs.shape(eqn.outvars[0]), *operands, **params)
            made = made if isinstance(made, Sequence) else [made]
            # A primitive can gain a parameter that changes its result, as `out_dtype` does.
            if [x.dtype for x in made] != dtypes:
                raise UnsupportedError(f"{name}, to another dtype")
            return made
        except (UnsupportedError, TypeError) as error:  # the second is an unknown parameter
            # That matters only if a result is used.
            likes = ((graphs.shape(atom), np.dtype("f")) for atom in eqn.outvars)
            return [nodes.node("unsupported", operands, str(error), *like) for like in likes]

    def _function(self, closed: Any, constants: list[Node], depth: int) -> control.Function:
        return lambda given: self.body(closed, [*constants, *given], depth)

    def _scan(self, eqn: JaxprEqn, operands: list[Node], depth: int) -> list[Node]:
        closed, length = eqn.params["jaxpr"], eqn.params["length"]
        end, count = graphs.unsliced(eqn)
        step = self._function(closed, operands[: end - count], depth)

        def row(x: Node, i: Node) -> tuple[list[Subscript], dict[int, Node]]:
            i = nodes.apply("sub", length - 1, i) if eqn.params["reverse"] else i
            return [Subscript(None), *map(Subscript, range(len(x.shape) - 1))], {0: i}

        def one(given: list[Node]) -> list[Node]:
            i, carry, stacks = given[0], given[1 : 1 + count], given[1 + count :]
            made = step(carry + [nodes.view(x, x.shape[1:], *row(x, i)) for x in operands[end:]])
            pairs = zip(stacks, made[count:], strict=True)
            return made[:count] + [nodes.scatter("set", x, y, *row(x, i)) for x, y in pairs]

        stacks = [nodes.constant(0, dtype_of(v), graphs.shape(v)) for v in eqn.outvars[count:]]
        carry = operands[end - count : end]
        return control.fori_loop(depth, nodes.constant(length, INDEX), one, carry + stacks)
