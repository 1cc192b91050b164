"""Finds where a function needs more digits of a scalar than its dtype holds.

Python does a function's arithmetic on plain numbers in float64. Traced, `t0 - 1.7e9` is done on
numbers that have already been rounded, and the difference is lost.
"""

import functools
from typing import Any

import jax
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
