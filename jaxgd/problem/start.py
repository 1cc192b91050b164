"""Where the lanes begin: at given parameters, at a function's, or where another run ended."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.core.backend import to_host
from jaxgd.core.checks.inputs import as_params
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.vectors import each_lane, real_dtype, shapes, take
from jaxgd.problem.call import Call, pick
from jaxgd.problem.model_state import as_model_state
from jaxgd.problem.objective import Settings
from jaxgd.problem.options import check_numbers, check_seeds


@pytree
class Start:
    params: Any  # a pytree, or a Staged function of a lane's settings
    state: Any = None  # the solver's, when a run continues
    past: Any = field(default_factory=dict)  # what verdicts need of that run, as in `Outcome`
    model_state: Any = None  # as `params`, with keys as their bits
    by_lane: bool = static(default=False)  # leaves have a lane axis
    # The names and dtypes of the settings that a function takes.
    needs: tuple[tuple[str, Any], ...] = static(default=())

    @functools.cached_property
    def like(self) -> Any:
        """The shapes and dtypes of one lane's parameters."""
        return self._shapes(self.params)

    @functools.cached_property
    def model_state_like(self) -> Any:
        return self._shapes(self.model_state)

    def of_lanes(self, lanes: Any) -> "Start":
        return take(self, lanes) if self.by_lane else self

    def single(self, settings: Settings) -> Any:
        """The parameters of one lane, for a start that has no lane axis."""
        return self._made(self.params, settings)

    def single_model_state(self, settings: Settings) -> Any:
        return self._made(self.model_state, settings)

    def spread(self, settings: Settings) -> tuple[Any, Any, Any, Any]:
        """The parameters, the solver's state, the model state and the past, with a lane axis."""
        lanes = len(settings["seed"])

        def spread(part: Any) -> Any:
            if isinstance(part, Staged):
                return each_lane(functools.partial(self._made, part), settings)
            return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lanes, *leaf.shape)), part)

        parts: Any = self.params, self.state, self.model_state, self.past
        return parts if self.by_lane else tuple(map(spread, parts))  # pyright: ignore

    def _shapes(self, part: Any) -> Any:
        return shapes(part.result if isinstance(part, Staged) else part, drop=self.by_lane)

    def _made(self, part: Any, settings: Settings) -> Any:
        if not isinstance(part, Staged):
            return part
        return part({name: settings[name].astype(dtype) for name, dtype in self.needs})


def start_and_settings(call: Call, rate: Any) -> tuple[Start, Settings]:
    """The settings have a lane axis. `rate` is None, "auto", a number or a vector."""

    def column(value: Any, dtype: Any) -> Any:
        xp = jnp if isinstance(value, Tracer) else np
        return xp.broadcast_to(xp.asarray(value).astype(dtype), (call.lanes,))

    seed = call.swept.get("seed", 0 if call.options.seed is None else call.options.seed)
    check_seeds(seed)
    floats = {name: values for name, values in call.swept.items() if name != "seed"}
    integers = {name for name, values in floats.items() if values.dtype.kind in "iu"}
    if rate is not None:
        floats["learning_rate"] = 1.0 if isinstance(rate, str) else rate
    if call.options.l1 is not None:
        floats["l1"] = 1.0
    check_numbers("l1", floats.get("l1", 0), zero=True)

    def settings(dtype: Any) -> dict[str, Any]:
        whole = jax.dtypes.canonicalize_dtype(int)
        columns = {n: column(v, whole if n in integers else dtype) for n, v in floats.items()}
        return {"seed": column(seed, np.uint32), **columns}

    start = _start(call, functools.partial(settings, jax.dtypes.canonicalize_dtype(float)))
    _check_model_state(call, start)
    return start, settings(real_dtype(start.like))


def _start(call: Call, settings: Callable[[], Settings]) -> Start:
    own, roles = {}, call.functions.keys() & {"start", "model_state"}
    if roles:
        routed = (name for role in sorted(roles) for name in call.route(role).values())
        every = shapes(settings(), drop=1)
        own = {name: every[name] for name in ("seed", *routed)}

    def read(role: str, given: Any, convert: Callable[[Any], Any]) -> Any:
        def make(own: Settings) -> Any:
            return convert(given(jax.random.key(own["seed"]), **pick(call.route(role), own)))

        return stage(make, own) if role in roles else convert(given)

    needs, start = tuple((name, own[name].dtype) for name in own), call.start
    if not isinstance(start, Start):
        start = Start(read("start", start, as_params), needs=needs)
    if call.options.model_state is None:
        return start
    model_state = read("model_state", call.options.model_state, as_model_state)
    if start.by_lane:
        shared = Start(None, model_state=model_state, needs=needs)
        model_state, needs = to_host(shared.spread(settings())[2]), ()
    return dataclasses.replace(start, model_state=model_state, needs=needs)


def _check_model_state(call: Call, start: Start) -> None:
    if start.model_state is not None and not call.asks("cost", "model_state"):
        raise TypeError(
            "The run has a model state, so the cost needs a parameter `model_state` after the "
            "data, with no default, and must return (cost, model_state)."
        )
    takers = [role for role in ("cost", *call.observers) if call.asks(role, "model_state")]
    if start.model_state is None and takers:
        raise TypeError(
            f"The {takers[0]} takes model_state, and the run has none: pass its first value as "
            "model_state=."
        )
