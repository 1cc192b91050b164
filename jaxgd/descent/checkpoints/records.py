"""The stored form of results. Folders outlive releases, so no name here may change its meaning."""

import collections
import functools
import re
import sys
from typing import Any

import jax
import numpy as np

from jaxgd.core.linear import Linear
from jaxgd.descent.checkpoints.folder import Record
from jaxgd.descent.results import Fit, History
from jaxgd.descent.status import Status


def of_fit(fit: Fit) -> Record:
    return {
        "params": of_tree(fit.params),
        "optimizer_state": of_tree(fit.state),
        "cost": fit.cost,
        "score": fit.score,
        "status": int(fit.status),
        "steps": fit.steps,
        "best_step": fit.best_step,
        "seed": fit.seed,
        "settings": {name: label(value) for name, value in fit.settings.items()},
        "history": of_history(fit.history),
        "path": fit.path,
        "past": dict(fit.past),
    }


def as_fit(record: Record, like: Any = None) -> Fit:
    params, state = jax.device_put(as_point(record, like))
    return Fit(
        params=params,
        state=state,
        cost=jax.device_put(record["cost"]),
        score=jax.device_put(record["score"]),
        status=Status(record["status"]),
        steps=record["steps"],
        best_step=record["best_step"],
        seed=record["seed"],
        settings={name: unlabelled(value) for name, value in record["settings"].items()},
        history=as_history(record["history"]),
        path=record["path"],
        past=record.get("past", {}),
    )


def label(value: Any) -> Any:
    """A setting as JSON. A function goes by its name."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return [label(item) for item in value]
    return re.sub(r" at 0x[0-9a-f]+", "", str(getattr(value, "__name__", value)))


def unlabelled(value: Any) -> Any:
    return tuple(map(unlabelled, value)) if isinstance(value, list) else value


def of_history(history: History) -> Record:
    named = {"metrics": dict(history.metrics), "final": dict(history.final)}
    return {"step": history.step, "cost": history.cost, **named}


def as_history(record: Record) -> History:
    return History(record["step"], record["cost"], record["metrics"], record.get("final", {}))


def as_point(record: Record, like: Any) -> tuple[Any, Any]:
    """The parameters and the optimizer's state, in the classes of `like` if that is given."""
    point = as_tree(record["params"]), as_tree(record["optimizer_state"])
    if like is None or point[0] is None:
        return point
    return jax.tree.structure(like).unflatten(jax.tree.leaves(point))


def of_tree(tree: Any) -> Any:
    """A pytree, with the kind of each node."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    node: Record = {"items": [of_tree(child) for _, child in pairs]}
    if type(tree) in (list, tuple):
        return {"kind": type(tree).__name__, **node}
    if type(tree) is Linear:
        return {"kind": "linear", "columns": tree.columns, **node}
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"kind": "dict", "keys": sorted(tree), **node}
    fields = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    origin = {"module": type(tree).__module__, "name": type(tree).__name__}
    return {"kind": "class", **origin, "fields": fields, **node}


def as_tree(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    items = [as_tree(item) for item in node["items"]]
    match node["kind"]:
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(zip(node["keys"], items, strict=True))
        case "linear":
            return Linear(items[0], items[1], node["columns"] and tuple(node["columns"]))
    return tuple.__new__(_named_tuple(node), items)


def _named_tuple(node: Record) -> Any:
    """The class itself if it is a named tuple that is imported, as optax's are, or a stand-in.

    A folder can thus neither import a module nor call a constructor.
    """
    found: Any = getattr(sys.modules.get(node["module"]), "__dict__", {}).get(node["name"])
    fields = tuple(node["fields"])
    same = isinstance(found, type) and getattr(found, "_fields", None) == fields
    return found if same and issubclass(found, tuple) else _stand_in(node["name"], fields)


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Node", fields, rename=True)


def of_loop(tree: Any) -> dict[str, np.ndarray]:
    """The loop's own state, by the paths of its leaves. Only a release with the same can resume."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_loop(record: Record, blank: Any) -> Any:
    expected = of_loop(blank)
    # A save may lack the excursions, and zero is the strictest value for them.
    for name in expected.keys() - record.keys():
        if (origin := record.get(name.replace(".excursion", ".origin"))) is not None:
            record = {**record, name: np.zeros_like(origin)}

    def kinds(leaves: Record) -> Any:
        return {name: (leaf.shape[1:], leaf.dtype) for name, leaf in leaves.items()}

    if kinds(record) != kinds(expected):
        raise ValueError(
            "This checkpoint was written by another release of jaxgd, or by another fast path, "
            f"whose loop keeps another state. Resume it where it began. {OR_CONTINUE}"
        )
    return jax.tree.structure(blank).unflatten(record[name] for name in expected)


OR_CONTINUE = (
    "Or read its result with jaxgd.load(folder), and pass that as the start of a new run, "
    "with a new folder."
)
