"""Finds where a function needs more digits of a scalar than its dtype holds.

Python does a function's arithmetic on plain numbers in float64. Traced, `t0 - 1.7e9` is done on
numbers that have already been rounded, and the difference is lost. Its integers never wrap around.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxgd.core.tracing.graphs import shape
from jaxgd.core.tracing.jaxprs import propagate
from jaxgd.core.tracing.staging import Staged

_OPERATIONS = {
    **{"add": np.add, "sub": np.subtract, "rem": np.fmod},
    **{"mul": np.multiply, "div": np.divide, "neg": np.negative, "max": np.maximum},
    **{"min": np.minimum, "convert_element_type": np.positive},
}
_CANCELLING = ("add", "sub", "rem")
_MOST_ERROR = 1e-3
_INDEXING = {"gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add"}
_EXACT = _INDEXING | {
    *("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "neg", "abs", "sign", "div", "rem"),
    *("min", "max", "clamp", "select_n", "convert_element_type", "broadcast_in_dim", "reshape"),
    *("squeeze", "concatenate", "stack", "random_seed", "random_fold_in"),
}


@np.errstate(all="ignore")
def cancels(staged: Staged, *args: Any) -> Any:
    """A mask of the lanes in which float32 cancels. A NumPy vector in `args` has the lanes' values.

    Any other leaf stands for an input that is not known, as are those after `args`.
    """
    scalars = [(np.float64(v.real), False) for vector in staged.literals for v in vector]
    given = [(v, True) if isinstance(v, np.ndarray) else None for v in jax.tree.leaves(args)]
    found = [np.False_]

    def follow(eqn: JaxprEqn, facts: list[Any]) -> Any:
        name = eqn.primitive.name
        if name not in _OPERATIONS or shape(eqn.outvars[0]):
            return None
        pairs = zip(eqn.invars, facts, strict=True)
        facts = [(np.real(a.val) * 1.0, False) if isinstance(a, Literal) else f for a, f in pairs]
        if not all(facts):
            return None
        values, swept = zip(*facts, strict=True)
        result = _OPERATIONS[name](*values)
        output: Any = eqn.outvars[0].aval
        if name in _CANCELLING and any(swept) and output.dtype == np.float32:
            found.append(abs(values[0]) * 2.0**-24 > _MOST_ERROR * abs(result))
        return result, any(swept)

    inputs = [None] * len(staged.constants) + scalars + given
    inputs += [None] * (len(staged.program.jaxpr.invars) - len(inputs))
    propagate(staged.program.jaxpr, inputs, follow, None)
    return functools.reduce(np.logical_or, found)


def may_wrap(staged: Staged, *args: Any) -> bool:
    """Whether it multiplies an integer, raises it to a power, or does else what 32 bits may not.

    The leaves of `args` are true for the integers to follow. They may be its first arguments only.
    """
    found = []

    def follow(eqn: Any, operands: list[bool]) -> bool:
        name = eqn.primitive.name
        found.append(any(operands[name == "cond" :]) and name not in _EXACT)
        gives_integers = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)
        return any(operands[: 1 if name in _INDEXING else None]) and gives_integers

    inputs = [False] * staged.first_argument + jax.tree.leaves(args)
    inputs += [False] * (len(staged.program.jaxpr.invars) - len(inputs))
    propagate(staged.program.jaxpr, inputs, follow, False)
    return any(found)
