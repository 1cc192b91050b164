"""The names that `optimizer` takes."""

import functools
from typing import Any

import optax

from jaxgd.core.checks.inputs import bound_keywords

SECOND_ORDER = ("auto", "gauss_newton", "newton", "newton_cg")
IN_OPTAX: dict[str, Any] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    **{name: getattr(optax, name) for name in ("adam", "adagrad", "rmsprop", "lbfgs")},
}


def resolved(optimizer: Any) -> Any:
    """With optax's function in the place of its name."""
    if not isinstance(optimizer, str) or optimizer in SECOND_ORDER:
        return optimizer
    if optimizer not in IN_OPTAX:
        raise ValueError(
            f"There is no solver named {optimizer!r}. The names are "
            f"{', '.join([*SECOND_ORDER, *IN_OPTAX])}. For any other of optax's, pass its "
            "function, as in optimizer=optax.adamw."
        )
    return IN_OPTAX[optimizer]


def name_of(optimizer: Any) -> str:
    """The name of an optax function, whatever its rate. Anything else is "optax"."""

    def parts(f: Any) -> Any:
        keywords = {n: repr(v) for n, v in bound_keywords(f).items() if n != "learning_rate"}
        return getattr(f, "func", f), keywords

    function, keywords = parts(optimizer)
    own = getattr(function, "__name__", "")
    if not keywords and getattr(optax, own, None) is function:
        return own
    return next((n for n, f in IN_OPTAX.items() if parts(f) == (function, keywords)), "optax")


def is_ready(optimizer: Any) -> bool:
    """Whether it has `init` and `update`, as a transformation and `optax.MultiSteps` do."""
    methods = (getattr(optimizer, name, None) for name in ("init", "update"))
    return all(map(callable, methods)) and not isinstance(optimizer, type)
