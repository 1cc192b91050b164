"""Migrates checkpoints of format 1."""

import collections
import re
from typing import Any

import numpy as np

from jaxgd.checkpoint.records import Record, of_tree
from jaxgd.core.vectors import shapes
from jaxgd.loop.task import Plan
from jaxgd.problem.functions import stage_objective, stage_user_cost, with_observers

_RENAMED = [  # the paths in the loop's state, by how they begin
    (r"\[0\]", ".lanes"),
    (r"\[1\]|\.history", ".lanes.history"),
    (r"\.now", ".lanes.current"),
    (r"\.lanes\.motion", ".lanes.checked"),
    (r"(\.lanes\.\w+)\.point\.residue", r"\1.compensation"),
    (r"(\.lanes\.\w+)\.point", r"\1"),
    (r"\.lanes\.settings\['(stream|variant)'\]", ".lanes.inputs.index"),
    (r"\.lanes\.settings", ".lanes.inputs.settings"),
    (r"\.lanes\.otherwise", ".lanes.fallback"),
    (r"\.lanes\.first_size", ".lanes.first_norm"),
    (r"\.lanes\.watch", ".lanes.monitor"),
    (r"\.window", ".cursor"),
    (r"\.clock\.careful_until", ".clock.costs_until"),
]
_UNCHANGED = "params", "cost", "score", "status", "steps", "best_step", "seed"
_Optimizer = collections.namedtuple("_Optimizer", "init update")


def upgraded(record: Record) -> Record:
    result, progress = record["result"], record["progress"]
    if "fit" in result:
        result, rows = {"sweep": _as_one_lane(result["fit"], progress or {})}, np.zeros(1, int)
        live = [{"rows": rows, "state": progress}]
        only = {"group": 0, "rows": rows, "live": live, "parked": None}
        progress = {"rung": 0, "pieces": [] if record["finished"] else [only]}
    for pool in progress["pieces"]:
        pool["parked"] = pool["parked"] and _state(pool["parked"])
        pool["live"] = [batch | {"state": _state(batch["state"])} for batch in pool["live"]]
    result = result["sweep"] | {"parts": [*map(_part, result["sweep"]["parts"])]}
    progress = {"rung": progress["rung"], "pools": progress["pieces"]}
    return record | {"result": result, "progress": progress}


def _as_one_lane(fit: Record, state: Record) -> Record:
    def lane(node: Any) -> Any:
        if isinstance(node, dict):
            return node | {"items": [*map(lane, node["items"])]}
        return None if node is None else np.asarray(node)[None]

    def lanes(named: Record) -> Record:
        return {name: lane(value) for name, value in named.items()}

    history, rate, zero = fit["history"], fit["settings"].get("learning_rate"), np.zeros(1, int)
    named = {name: lanes(history.get(name, {})) for name in ("metrics", "final")}
    part = lanes({name: fit[name] for name in (*_UNCHANGED, "optimizer_state")}) | {
        "lanes": zero,
        "learning_rate": lane(rate if isinstance(rate, float) else np.nan),
        "distance": state.get(".lanes.watch.distance", np.zeros(1)),
        "cost_slack": np.zeros(1),
        "history": history | named | {"cost": lane(history["cost"])},
        "path": fit["path"],
        "past": lanes(fit.get("past", {})),
    }
    settings = [{"name": n, "labels": [v], "index": zero} for n, v in fit["settings"].items()]
    return {"settings": settings, "shape": (), "cost_axes": (), "start_axes": (), "parts": [part]}


def _part(old: Record) -> Record:
    rate = old["learning_rate"]
    outcome = {name: old[name] for name in (*_UNCHANGED, "distance")} | {
        "state": old["optimizer_state"],
        "slack": old["cost_slack"],
        "settings": of_tree({} if np.isnan(rate).all() else {"learning_rate": rate}),
        "past": of_tree(old.get("past", {})),
    }
    return {name: old[name] for name in ("lanes", "history", "path")} | {"outcome": outcome}


def _state(old: Record) -> Record:
    def renamed(path: str) -> str:
        for before, after in _RENAMED:
            path = re.sub(f"^(?:{before})", after, path)
        return path

    new = {renamed(path): leaf for path, leaf in old.items()}
    if ".lanes.monitor.origin" in new:  # where the excursions are missing, zero is the strictest
        new.setdefault(".lanes.monitor.excursion", np.zeros_like(new[".lanes.monitor.origin"]))
    return new


def functions(plan: Plan) -> Record:
    """What its identity has in the place of `identity.functions`."""
    call, like, settings, task = plan.call, plan.start.like, plan.inputs.settings, plan.task
    own = {name: settings[name] for name in ("seed", *call.route("cost").values())}
    data, batch = shapes(call.data), None
    if task.data.is_sampled:
        settings, batch = settings | {"stream": plan.inputs.index}, task.data.step_shapes()
    objective = stage_objective(call, plan.start, settings, data, batch)
    objective = with_observers(objective, call, plan.start, settings, None)
    cost = objective.on_batch(batch or data, shapes(settings, drop=1), np.int32(0))
    method: Any = plan.method
    solver = method._replace(to_minimum=None).stage(like, cost)
    return {
        "start": plan.start.params,
        "cost": stage_user_cost(call, plan.start, own, data),
        **{name: getattr(objective, name) for name in ("project", "score", "record")},
        "optimizer": _Optimizer(solver.first, solver.update),
        "history": (task.schedule.recorded, task.schedule.every_step),
    }
