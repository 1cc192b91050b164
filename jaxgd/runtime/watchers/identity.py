"""What makes two calls the same run. Only what the user wrote goes into it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.core.checks.inputs import as_params, n_rows
from jaxgd.core.tracing.digests import digest
from jaxgd.core.tracing.staging import stage
from jaxgd.core.vectors import shapes
from jaxgd.loop.task import Plan
from jaxgd.problem.call import is_start_function, pick, record_role
from jaxgd.problem.functions import asked
from jaxgd.problem.objective import Named
from jaxgd.runtime.hardware.processes import Processes

Identity = list[dict[str, str]]
"""Named digests in tiers. A change in one tier can change the later ones, as a shape does."""

_OPTIONS = ("steps", "epochs", "tol", "max_steps", "batch_size", "replace", "has_aux", "patience")


def functions(plan: Plan) -> dict[str, Any]:
    """Each of the user's functions, traced by itself on the arguments that it gets."""
    call, options, like = plan.call, plan.call.options, plan.start.like
    settings, key = shapes(plan.inputs.settings, drop=1), jax.eval_shape(jax.random.key, 0)
    model_state = plan.start.model_state_like
    named = Named(shapes(np.int32(0)), shapes(plan.task.solver.state_shapes), model_state)
    # A model state may have a batch's shape. The data's sharding must not show.
    data = shapes(call.data) if model_state is None else plan.task.data.step_shapes()

    def traced(function: Any, role: str, *args: Any, **keywords: Any) -> Any:
        def filled(args: Any, own: Any, named: Named) -> Any:
            return function(*args, **own, **asked(call, role, named))

        keywords |= pick(call.route(role), settings)
        unread = (name for name in Named._fields if not call.asks(role, name))
        return function and stage(filled, args, keywords, named._replace(**dict.fromkeys(unread)))

    def start(*args: Any, **keywords: Any) -> Any:
        return as_params(call.start(*args, **keywords))

    def cost(*args: Any, **keywords: Any) -> Any:
        rows = n_rows(call.cost, call.data) if call.takes("n_rows") else 0
        return call.cost(*args, **keywords, **({"n_rows": rows} if rows else {}))

    begun = traced(start, "start", key) if is_start_function(call.start) else plan.start.params
    keyed, history = {"key": key} if call.takes("key") else {}, options.history
    return {
        "start": begun,
        "cost": traced(cost, "cost", like, *data, **keyed),
        "project": traced(options.project, "project", like),
        "score": traced(options.score, "score", like),
        "record": {n: traced(f, record_role(n), like) for n, f in (options.record or {}).items()},
        "optimizer": plan.method.definition(like, settings),
        "history": history if isinstance(history, bool) else np.unique(np.fromiter(history, int)),
    }


def identify(plans: Sequence[Plan], about: dict[str, Any], functions: Any = functions) -> Identity:
    """`about` is what the plans share."""

    def tiers_of(plan: Plan) -> list[dict[str, Any]]:
        own, settings = functions(plan), plan.inputs.settings
        given = {name: getattr(plan.call.options, name) for name in (*_OPTIONS, "fast")}
        given: Any = {
            name: None if value is None else float(value) for name, value in given.items()
        }
        if plan.call.options.bounds is not None:
            given["bounds"] = jax.tree.leaves(plan.task.objective.project)
        if plan.start.model_state is not None:
            given["model_state"] = plan.start.model_state
        start = own["start"], plan.start.state, plan.first_step
        rate = "auto" if plan.task.criteria.adaptive else settings.get("learning_rate")
        return [
            {**given, "seed": settings["seed"], "start": start, "l1": plan.task.objective.l1},
            {name: own[name] for name in ("cost", "project", "score", "record")},
            {"optimizer": own["optimizer"], "learning_rate": rate, "history": own["history"]},
        ]

    tiers, sums = [about], {}
    for alike in zip(*map(tiers_of, plans), strict=True):
        tiers.append({name: [tier[name] for tier in alike] for name in alike[0]})
    return [{name: digest(part, sums) for name, part in tier.items()} for tier in tiers]


def agreed_identity(plans: Sequence[Plan], about: dict[str, Any], processes: Processes) -> Identity:
    for tier in (identity := identify(plans, about)):
        if names := [name for name, digest in tier.items() if not processes.agree(digest)]:
            raise ValueError(
                f"The processes differ in their {', '.join(names)}, but they share one run. "
                "Make the same call in each, with any random data seeded. For a sweep of "
                "each process's own, pass devices=jax.local_devices()."
            )
    return identity


def differences(old: Identity, new: Identity) -> list[str]:
    """The names in the first tier that differs."""
    for before, now in zip(old, new, strict=False):
        if names := [name for name in before | now if before.get(name) != now.get(name)]:
            return names
    return []
