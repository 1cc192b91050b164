"""Saves tracing a function again, where its code proves that the trace cannot have changed.

A function's recipe is its code and the present value of every name that the code reads, down to
plain numbers and the functions of JAX and optax. Whatever else it can reach, such as an array, an
object or a file, may change unseen. Such a function has no recipe, and is traced on every call.
"""

import builtins
import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.linear import Linear

_LIBRARIES = ("jax.", "optax.", "jaxgd.costs.", "math.")
_BUILT_IN = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map),
    *(max, min, pow, range, reversed, round, sorted, sum, tuple, zip, TypeError, ValueError),
    functools.partial,
)
_DEEPEST, _LONGEST = 24, 256


class _OpaqueError(Exception):
    """The value may hold state that its recipe would not show."""


def once[Made](make: Callable[[], Made], code: Any, arguments: Any, params: Any) -> Made:
    """`make()`, which traces the functions in `code` on `arguments`, or its earlier result.

    `params` is that part of the arguments whose containers the functions can see.
    """
    leaves, structure = jax.tree.flatten(arguments)
    try:
        recipe = _recipe(code, _is_plain(jax.tree.structure(params)), 0)
    except _OpaqueError:
        return make()
    kinds = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
    known = _remembered((recipe, structure, *kinds, context().shape))
    if not known:
        known.append(make())
    return known[0]


@functools.lru_cache(maxsize=256)
def _remembered(key: Hashable) -> list[Any]:
    return []


_traces = itertools.count()


@jax.jit
def context() -> jax.Array:
    """An empty array, whose shape is new wherever JAX would trace anew, as with float64 on."""
    return jnp.zeros((0, next(_traces)))


def _is_plain(structure: Any) -> bool:
    """Whether a pytree is free of the user's classes, whose methods no recipe covers."""
    kind, _ = structure.node_data() or (tuple, None)
    plain = kind in (tuple, list, dict, type(None), Linear)
    return plain and all(map(_is_plain, structure.children()))


def _recipe(value: Any, reads_code: bool, depth: int) -> Hashable:
    """Without `reads_code`, the user's functions have no recipe."""
    inner, kind = functools.partial(_recipe, reads_code=reads_code, depth=depth + 1), type(value)
    if depth > _DEEPEST or value is jnp.load:
        raise _OpaqueError
    if value is None or kind in (bool, int, float, complex, str) or isinstance(value, np.dtype):
        return kind, repr(value)  # as a number, -0.0 would equal 0.0
    if kind in (tuple, list, dict) or (issubclass(kind, tuple) and in_library(kind.__module__)):
        if len(value) > _LONGEST:
            raise _OpaqueError
        return kind, *map(inner, value.items() if kind is dict else value)
    if kind is functools.partial:
        return kind, inner((value.func, value.args, value.keywords, vars(value)))
    if kind is types.FunctionType and not in_library(value.__globals__.get("__name__")):
        if not reads_code or (paths := _globals_read(value.__code__)) is None:
            raise _OpaqueError
        read = [_look_up(path, value.__globals__) for path in paths]
        return value.__code__, inner((_bound_values(value), read))
    if any(value is known for known in _BUILT_IN) or _is_library_name(value):
        return value
    if kind is types.FunctionType:  # one that a library has made, as `jax.vmap` and `optax.adam` do
        return value.__code__, inner(_bound_values(value))
    raise _OpaqueError


def _bound_values(function: types.FunctionType) -> tuple[Any, ...]:
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError as error:  # a cell that is still empty
        raise _OpaqueError from error
    return cells, function.__defaults__, function.__kwdefaults__, vars(function)


def in_library(module: Any) -> bool:
    name = f"{module}."
    return name.startswith(_LIBRARIES) and not name.startswith("jax.experimental.")  # has file I/O


def _is_library_name(value: Any) -> bool:
    """Whether a library defines it at a module's top level, unlike `jax.custom_vjp(jnp.sign)`."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (callable(value) and in_library(module) and isinstance(name, str)):
        return False
    return getattr(sys.modules.get(str(module)), name, None) is value


def _look_up(path: tuple[str, ...], scope: dict[str, Any]) -> Any:
    """A global name's value. For a module, that of the attribute which the code goes on to."""
    first, *attributes = path
    value = scope.get(first, getattr(builtins, first, builtins))
    for attribute in attributes:
        if isinstance(value, types.ModuleType):
            value = getattr(value, attribute, builtins)  # a module, and so opaque, if it is missing
    return value


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[tuple[str, ...], ...] | None:
    """Each global name with the attributes that follow it, or None if the code reaches further."""
    paths: list[list[str]] = []
    for part in nested_code(code):
        path: list[str] = []
        for step in dis.get_instructions(part):
            rebinds = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval[0] != "_"
            if step.opname == "LOAD_GLOBAL":
                paths.append(path := [step.argval])
            elif rebinds or (step.opcode in dis.hasname and not is_attribute):
                return None  # an import, an assignment outside, or a look at a private attribute
            elif is_attribute and not step.is_jump_target:
                path.append(step.argval)
            else:
                path = []
    return tuple(dict.fromkeys(map(tuple, paths)))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
