"""Reads a call's optax optimizer and its learning rate."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxgd.core.checks.inputs import bound_keywords, home_module, keywords, open_keywords
from jaxgd.core.tracing.recipes import once
from jaxgd.core.tracing.staging import stage
from jaxgd.problem.call import Call, pick
from jaxgd.problem.objective import BoundCost, Settings
from jaxgd.problem.optimizers import is_ready, name_of
from jaxgd.problem.options import check_numbers
from jaxgd.solvers.base import Solver
from jaxgd.solvers.optax_adapters import first_update
from jaxgd.solvers.optax_staging import staged

_DEFAULT_RATE = 0.01


class OptaxMethod(NamedTuple):
    optimizer: Any
    names: Mapping[str, str]  # for each keyword of an optimizer function, the setting that it gets
    rate: Any
    is_plain_descent: bool
    to_minimum: bool | None  # as `staged` takes it

    def make(self, settings: Settings) -> Any:
        made = self.optimizer
        made = made if is_ready(made) else made(**pick(self.names, settings))
        if not is_ready(made):
            raise TypeError(
                f"The optimizer function returned {made!r:.60}: it must return an optax "
                "transformation, as optax.adam does."
            )
        return made

    def name(self, params: Any, cost: BoundCost) -> str:
        return name_of(self.optimizer)

    def stage(self, params: Any, cost: BoundCost) -> Solver:
        code = "optimizer", self.optimizer, dict(self.names), self.to_minimum
        make = functools.partial(staged, self.make, params, cost, self.to_minimum)
        return once(make, code, (params, cost), params)

    def definition(self, params: Any, settings: Settings) -> Any:
        own = {name: settings[name] for name in self.names.values()}
        return stage(lambda params, own: first_update(self.make(own), params), params, own)


def choose(call: Call) -> OptaxMethod | None:
    optimizer, names = call.options.optimizer, dict(call.route("optimizer"))
    if not (is_ready(optimizer) or callable(optimizer)):
        return None
    rate = _rate(optimizer, call.swept.get("learning_rate", call.options.learning_rate))
    plain = is_bare_sgd(optimizer) and not (names or callable(rate))
    if not plain and (call.options.l1 is not None or "l1" in call.swept):
        raise ValueError(
            "l1 takes proximal steps, which in optax work only with plain descent at a constant "
            "rate. Leave out the optimizer and its settings, or put the penalty in the cost."
        )
    to_minimum = None if is_sgd(optimizer) else not call.options.fixed_length
    if callable(rate):
        scheduled = functools.partial(optimizer, learning_rate=rate)
        return OptaxMethod(scheduled, names, None, plain, to_minimum)
    if isinstance(rate, str):
        if rate != "auto":
            raise ValueError(f'learning_rate must be a number, a schedule or "auto", not {rate!r}.')
        if not is_sgd(optimizer):
            raise ValueError(
                'learning_rate="auto" follows the curvature, which says nothing of a good rate for '
                "an optimizer other than optax.sgd. Find one with jaxgd.sweep."
            )
    elif rate is not None:
        if "learning_rate" not in call.swept and np.ndim(rate):
            raise ValueError("learning_rate must be one number. To try several, use jaxgd.sweep.")
        check_numbers("learning_rate", rate)
    names |= {} if rate is None else {"learning_rate": "learning_rate"}
    return OptaxMethod(optimizer, names, rate, plain, to_minimum)


def _rate(optimizer: Any, given: Any) -> Any:
    if given is None:
        return _DEFAULT_RATE if needs_rate(optimizer) else None
    if is_ready(optimizer):
        raise ValueError(
            "A ready optimizer has its learning rate already. Pass the function, as in "
            "optimizer=optax.adam, or leave out learning_rate."
        )
    if "learning_rate" in bound_keywords(optimizer):
        raise ValueError(
            "learning_rate is given twice, to the call and by functools.partial: keep one."
        )
    if "learning_rate" not in keywords(optimizer, 0):
        raise ValueError("The optimizer function has no parameter named learning_rate: add one.")
    return given


def is_sgd(optimizer: Any) -> bool:
    """Whether it is the function `optax.sgd`, with or without some of its keywords bound."""
    return getattr(optimizer, "func", optimizer) is optax.sgd


def is_bare_sgd(optimizer: Any) -> bool:
    return is_sgd(optimizer) and not bound_keywords(optimizer)


def takes_rate(optimizer: Any) -> bool:
    return callable(optimizer) and "learning_rate" in open_keywords(optimizer, 0)


def needs_rate(optimizer: Any) -> bool:
    """Whether it is a function whose `learning_rate` has no default, or none that descends."""
    takers = keywords(optimizer, 0) if callable(optimizer) else {}
    if (taker := takers.get("learning_rate")) is None:
        return False
    # With no rate, optax leaves out the change of sign too. Only its L-BFGS makes up for that.
    climbs = home_module(optimizer).startswith("optax.") and "linesearch" not in takers
    return taker.default is taker.empty or (taker.default is None and climbs)
