"""Where the lanes begin: at given parameters, at a function's, or where another run ended."""

import functools
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxgd.core.checks.inputs import as_params
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tracing.staging import Staged, stage
from jaxgd.core.vectors import each_lane, real_dtype, shapes, take
from jaxgd.problem.call import Call, is_start_function, pick
from jaxgd.problem.objective import Settings
from jaxgd.problem.options import check_numbers, check_seeds


@pytree
class Start:
    params: Any  # a pytree, or a Staged function of a lane's settings
    state: Any = None  # the solver's, when a run continues
    past: Any = field(default_factory=dict)  # what verdicts need of that run, as in `Outcome`
    by_lane: bool = static(default=False)  # leaves have a lane axis
    # The names and dtypes of the settings that a function takes.
    needs: tuple[tuple[str, Any], ...] = static(default=())

    @functools.cached_property
    def like(self) -> Any:
        """The shapes and dtypes of one lane's parameters."""
        made = isinstance(self.params, Staged)
        return shapes(self.params.result if made else self.params, drop=self.by_lane)

    def of_lanes(self, lanes: Any) -> "Start":
        return take(self, lanes) if self.by_lane else self

    def single(self, settings: Settings) -> Any:
        """The parameters of one lane, for a start that has no lane axis."""
        if not isinstance(self.params, Staged):
            return self.params
        return self.params({name: settings[name].astype(dtype) for name, dtype in self.needs})

    def spread(self, settings: Settings) -> tuple[Any, Any, Any]:
        """The parameters, the solver's state and the past, with a lane axis."""
        if isinstance(self.params, Staged):
            return each_lane(self.single, settings), None, {}
        own, lanes = (self.params, self.state, self.past), len(settings["seed"])
        if self.by_lane:
            return own
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lanes, *leaf.shape)), own)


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

    if isinstance(call.start, Start):
        start = call.start
    elif is_start_function(call.start):

        def make(own: Any) -> Any:
            key = jax.random.key(own["seed"])
            return as_params(call.start(key, **pick(call.route("start"), own)))

        own = shapes(settings(jax.dtypes.canonicalize_dtype(float)), drop=1)
        own = {name: own[name] for name in ("seed", *call.route("start").values())}
        start = Start(stage(make, own), needs=tuple((name, own[name].dtype) for name in own))
    else:
        start = Start(as_params(call.start))
    return start, settings(real_dtype(start.like))
