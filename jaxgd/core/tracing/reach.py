"""Lists the Python values that a function can reach, which its trace does not show."""

import contextlib
import functools
import logging
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from jaxgd.core.arrays import is_table
from jaxgd.core.tracing.recipes import nested_code

_MOST_VALUES = 5000
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def reachable(root: Any, name: str) -> list[tuple[str, Any]]:
    """Nearest first, with their names. The globals of an installed library are left out."""
    found, seen = [(name, root)], {id(root)}
    for name, value in found:
        for own, part in _parts(name, value):
            if len(found) == _MOST_VALUES:
                break
            if is_plain(part) or id(part) not in seen:
                seen.add(id(part))
                found.append((own, part))
    return found


def is_plain(value: Any) -> bool:
    """A number, a string, or a list of numbers."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float | complex | str | bytes | None)


def is_installed(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_INSTALLED)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for own, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                yield own, cell.cell_contents
        yield from [("a default", default) for default in value.__defaults__ or ()]
        yield from (value.__kwdefaults__ or {}).items()
        if not is_installed(value):
            names = [own for code in nested_code(value.__code__) for own in code.co_names]
            for own in filter(value.__globals__.__contains__, names):
                yield own, (found := value.__globals__[own])
                if isinstance(found, types.ModuleType):
                    yield from ((f"{own}.{n}", vars(found)[n]) for n in names if n in vars(found))
    elif isinstance(value, functools.partial):
        yield from [(name, value.func), ("args", value.args), *value.keywords.items()]
    elif isinstance(value, types.MethodType):
        yield from [(name, value.__func__), ("self", value.__self__)]
    elif is_plain(value) or is_table(value):
        return
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", item) for key, item in items)
    elif not isinstance(value, types.ModuleType | type | logging.Logger):
        yield from ((f"{name}.{k}", v) for k, v in getattr(value, "__dict__", {}).items())
        kinds = type(value).__mro__
        slots = (k for kind in kinds for k in vars(kind).get("__slots__", ()) if k[0] != "_")
        yield from ((f"{name}.{k}", getattr(value, k, None)) for k in slots)
        methods = (item for kind in kinds for item in vars(kind).items())
        own = ((k, v) for k, v in methods if isinstance(v, types.FunctionType))
        yield from ((f"{name}.{k}", v) for k, v in own if not is_installed(v))
