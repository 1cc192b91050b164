"""Continues a run from its result."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.descent.call import Call
from jaxgd.descent.optimizers import needs_rate
from jaxgd.descent.results import Fit, History
from jaxgd.descent.starts import Start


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
    if options.learning_rate is None and needs_rate(options.optimizer):
        options = dataclasses.replace(options, learning_rate=fit.settings.get("learning_rate"))
    start = Start(fit.params, fit.state)
    return dataclasses.replace(call, start=start, options=options, first_step=int(fit.steps))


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
    return History(
        step, join("cost"), {name: join(name) for name in {**old.metrics, **new.metrics}}
    )


def _columns(history: History) -> dict[str, Any]:
    return {"cost": history.cost, **history.metrics}
