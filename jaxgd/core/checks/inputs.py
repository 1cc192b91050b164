"""Checks a start, data and a cost, and puts them in the form that compiled code takes."""

import functools
import inspect
import numbers
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.arrays import as_array, is_table
from jaxgd.core.checks.broadcasts import refuse_accidental_broadcast
from jaxgd.core.checks.closures import refuse_ruined_constants
from jaxgd.core.checks.integers import refuse_overflow
from jaxgd.core.checks.models import refuse_model_state
from jaxgd.core.precision import narrow
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.vectors import shapes


def as_params(start: Any) -> Any:
    """`start` with every leaf an array of floats or complex numbers."""

    def convert(path: Any, leaf: Any) -> Any:
        name = f"start{jax.tree_util.keystr(path)}"
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise TypeError(
                f"{name} is {leaf!r:.60}, but every leaf of the start must be a number or an "
                "array. Bind anything else to the cost; split an Equinox model with eqx.partition."
            )
        array = as_array(leaf, name)
        dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        settled = array.dtype == dtype and not getattr(array, "weak_type", False)
        return array if settled and isinstance(array, jax.Array) else array.astype(dtype)

    refuse_model_state(start)
    params = jax.tree.map_with_path(convert, start)
    if not sum(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError("The start holds no numbers: give the parameters' first values.")
    return params


def as_data(cost: Callable[..., Any], data: tuple[Any, ...]) -> tuple[Any, ...]:
    """The data as JAX arrays. Lists of numbers, frames and series each become one array."""
    arguments = tuple(map(as_argument, data, data_names(cost, len(data))))
    on_host = [leaf for leaf in jax.tree.leaves(arguments) if not isinstance(leaf, jax.Array)]
    placed = iter(on_host and jax.device_put(on_host))  # one call is far quicker than several
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else next(placed), arguments)


def data_names(cost: Callable[..., Any], count: int) -> list[str]:
    """What the cost calls its data."""
    positional = [p.name for p in signature(cost).values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [positional[i] if i < len(positional) else f"data[{i - 1}]" for i in range(1, count + 1)]


def as_argument(argument: Any, name: str, by_lane: bool = False) -> Any:
    """With `by_lane`, the rows are on the second axis of each array."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or type(leaf) in (bool, float, complex):
            return leaf
        full_name = name + jax.tree_util.keystr(path)
        array = as_array(leaf, full_name)
        if by_lane and array.ndim > 1:
            return narrow(array.swapaxes(0, 1), full_name).swapaxes(0, 1)
        return narrow(array, full_name)

    return jax.tree.map_with_path(convert, argument, is_leaf=is_list_of_values)


def is_list_of_values(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return first is None or np.isscalar(first)


def with_checked_keywords(cost: Callable[..., Any]) -> Callable[..., Any]:
    """Gives data that `functools.partial` bound the same checks as any other data."""
    if not callable(cost):
        raise TypeError(f"The cost must be a function of (params, *data), not {cost!r:.60}.")
    if not isinstance(cost, functools.partial):
        return cost
    checked = {
        name: narrow(as_array(value, name), name)
        for name, value in cost.keywords.items()
        if is_table(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "iuf")
    }
    return functools.partial(cost, **checked)


_signatures: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def signature(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if type(function) is types.FunctionType and not vars(function):
        # Reading it is a tenth of a short call. A notebook's reload changes these parts in place.
        parts = function.__code__, function.__defaults__, function.__kwdefaults__
        if not all(map(operator.is_, parts, _signatures.get(function, (None,)))):
            _signatures[function] = *parts, inspect.signature(function).parameters
        return _signatures[function][-1]
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some built-in functions have none
        return {}


def keywords(function: Callable[..., Any], taken: int) -> dict[str, inspect.Parameter]:
    """The parameters that are left to pass by name, after `taken` positional arguments."""
    return {
        name: p
        for i, (name, p) in enumerate(signature(function).items())
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and i >= taken)
    }


def _layers(function: Any) -> Iterator[Any]:
    """The function, and those inside it that `functools.partial` or a decorator has wrapped."""
    while function is not None:
        yield function
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)


def bound_keywords(function: Any) -> dict[str, Any]:
    partials = [layer for layer in _layers(function) if isinstance(layer, functools.partial)]
    return {name: value for layer in partials[::-1] for name, value in layer.keywords.items()}


def home_module(function: Any) -> str:
    return str(getattr([*_layers(function)][-1], "__module__", ""))


def open_keywords(function: Callable[..., Any], taken: int) -> dict[str, inspect.Parameter]:
    """Those of `keywords` that nothing has bound yet."""
    bound = bound_keywords(function)
    return {name: p for name, p in keywords(function, taken).items() if name not in bound}


def lengths(cost: Callable[..., Any], data: tuple[Any, ...]) -> dict[str, int | None]:
    """The rows in each array of the data, by its name. A scalar has None."""
    return {
        name + jax.tree_util.keystr(path): leaf.shape[0] if leaf.shape else None
        for name, argument in zip(data_names(cost, len(data)), data, strict=True)
        for path, leaf in jax.tree.leaves_with_path(argument)
    }


def described(lengths: Mapping[str, int | None]) -> str:
    return ", ".join(f"{name} has {length or 'no'} rows" for name, length in lengths.items())


def n_rows(cost: Callable[..., Any], data: tuple[Any, ...]) -> int:
    """The value for a cost that declares `n_rows`, or zero if there are no rows."""
    counts = {name: n for name, n in lengths(cost, data).items() if n is not None}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The cost takes n_rows, but its data differ in length: {described(counts)}. Give them "
            "the same rows, or bind n_rows or the other arrays with functools.partial."
        )
    return next(iter(counts.values()), 0)


def bound(cost: Callable[..., Any], data: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The cost with `n_rows` filled, if it declares that, and the data as arrays."""
    cost = with_checked_keywords(cost)
    data = as_data(cost, data)
    if "n_rows" in open_keywords(cost, 1 + len(data)) and (rows := n_rows(cost, data)):
        cost = functools.partial(cost, n_rows=rows)
    return cost, data


def stage_cost(cost: Callable[..., Any], params: Any, *rest: Any) -> Staged:
    """Stages `cost(params, *rest) -> (value, metrics)`, and checks that it is a sound cost."""

    def checked(*args: Any) -> Any:
        value, metrics = cost(*args)
        if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise TypeError(
                f"The cost must return one number, but returned a {type(value).__name__}. "
                "To return (cost, metrics), pass has_aux=True."
            )
        value = jnp.asarray(value)
        if value.shape:
            raise ValueError(
                f"The cost must return a scalar, but returned shape {value.shape}. "
                "Reduce it with jnp.mean or jnp.sum."
            )
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"The cost must return a real float, but returned {value.dtype}. A count has no "
                "gradient, and a complex value needs abs or its real part."
            )
        return value, metrics

    staged = stage(checked, params, *rest)
    refuse_accidental_broadcast(staged.program, parameter_inputs(staged, params))
    return staged


def stage_plain_cost(cost: Callable[..., Any], params: Any, data: tuple[Any, ...]) -> Staged:
    """Stages a cost that has no metrics, as a function of `(params, data)`."""
    staged = stage_cost(lambda params, data: (cost(params, *data), {}), params, data)
    refuse_altered_numbers(cost, staged, shapes(params), data)
    return staged


def refuse_altered_numbers(function: Any, staged: Staged, *args: Any) -> None:
    """Raises if numbers change their meaning inside the trace. `args` are as it was staged on."""
    refuse_ruined_constants(function, staged)
    refuse_overflow(staged, *args)


def parameter_inputs(cost: Staged, params: Any) -> range:
    """Which of a staged cost's inputs are the parameters."""
    return range(cost.first_argument, cost.first_argument + len(jax.tree.leaves(params)))
