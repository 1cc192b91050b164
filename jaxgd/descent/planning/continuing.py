"""Continues a run from its result."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.descent.planning.call import Call
from jaxgd.descent.planning.keywords import bind, takers
from jaxgd.descent.planning.optimizers import takes_rate
from jaxgd.descent.planning.starts import Start
from jaxgd.descent.results import Fit, History


def continued(call: Call, fit: Fit) -> Call:
    """The call that takes up `fit`. Its learning rate and seed hold unless the call has others."""
    if fit.params is None:
        raise ValueError('That run kept no parameters: sweep with keep="all" to continue one.')
    if isinstance(fit.steps, Tracer):
        raise TypeError(
            "A run that was made inside a JAX transformation cannot be continued there. "
            "Take all the steps in one call, or start afresh from its .params."
        )
    options = call.options
    if options.seed is None:
        options = dataclasses.replace(options, seed=fit.seed)
    if options.learning_rate is None and takes_rate(options.optimizer):
        options = dataclasses.replace(options, learning_rate=fit.settings.get("learning_rate"))
    start = Start(fit.params, fit.state, for_verdicts(fit.past))
    call = dataclasses.replace(call, start=start, options=options, first_step=int(fit.steps))
    return dataclasses.replace(call, first_length=first_length(fit))


def first_length(fit: Fit) -> int | None:
    """The `steps` that the run's functions were first given, if any were."""
    return int(fit.past["steps"]) if "steps" in fit.past else None


def for_verdicts(past: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in past.items() if name != "steps"}


def inheritance(call: Call, fit: Fit, given: Collection[str]) -> dict[str, Any]:
    """The settings of a sweep's lane that go on with it, unless the call has `given` its own."""
    left = {name: value for name, value in fit.settings.items() if name not in given}
    if isinstance(left.get("optimizer"), str):
        raise ValueError(
            f"The run to continue had the optimizer {left['optimizer']!r}, of which a folder keeps "
            "only the name: pass it as optimizer=."
        )
    # A run to convergence takes all the rows.
    own = ("optimizer", "l1", "batch_size")[: 2 + call.options.fixed_length]
    options = {name: left[name] for name in own if name in left}
    call = dataclasses.replace(call, options=dataclasses.replace(call.options, **options))
    return {name: value for name, value in left.items() if name in options or takers(name, call)}


def resumed(call: Call, fit: Fit, given: Collection[str]) -> Call:
    """A single run that takes up `fit`, with its lane's settings."""
    values = inheritance(call, fit, given)
    options = {name: values[name] for name in values.keys() & {"optimizer", "l1", "batch_size"}}
    if not call.options.fixed_length:
        options.pop("batch_size", None)
    call = dataclasses.replace(call, options=dataclasses.replace(call.options, **options))
    return dataclasses.replace(bind(continued(call, fit), values), inherited=values)


def joined(start: Any, fit: Fit) -> Fit:
    """`fit`, with the history of the run that it continues, if it does, before its own."""
    if not isinstance(start, Fit):
        return fit
    return dataclasses.replace(fit, history=after(start.history, int(start.steps), fit.history))


def after(old: History, end: int, new: History) -> History:
    """`old` up to step `end`, then `new`. What only one of them recorded is NaN in the other."""
    xp = jnp if isinstance(new.cost, Tracer) else np
    axis = np.ndim(new.cost) - 1
    kept = np.asarray(old.step) < end
    counts = int(kept.sum()), len(new.step)

    def join(name: str) -> Any:
        before, now = (_columns(history).get(name) for history in (old, new))
        entry = now.shape[axis + 1 :] if now is not None else np.shape(old[name])[old.cost.ndim :]
        before = None if before is None else np.compress(kept, before, axis=old.cost.ndim - 1)
        parts = [
            xp.broadcast_to(xp.nan if part is None else part, (*new.cost.shape[:axis], n, *entry))
            for part, n in zip((before, now), counts, strict=True)
        ]
        return xp.concatenate(parts, axis)

    step = np.concatenate([np.asarray(old.step)[kept], new.step])
    metrics = {name: join(name) for name in {**old.metrics, **new.metrics}}
    # Exact values after noisy ones need no other check of where they end.
    final = {name: np.full(new.cost.shape[:axis], -np.inf) for name in old.final} | {**new.final}
    return History(step, join("cost"), metrics, final)


def _columns(history: History) -> dict[str, Any]:
    return {"cost": history.cost, **history.metrics}
