"""The stored form of results and of the loop's state. No name in it may change its meaning."""

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgd.core.keys import KeyBits
from jaxgd.core.linear import Linear
from jaxgd.loop.ending.outcome import Outcome
from jaxgd.problem.settings import labels
from jaxgd.problem.settings.grid import Grid
from jaxgd.results.history import History
from jaxgd.results.parts import Part

Record = dict[str, Any]

OR_CONTINUE = (
    "Or read its result with jaxgd.load(folder), and pass that as the start of a new run, "
    "with a new folder."
)


def of_result(parts: Sequence[Part], grid: Grid) -> Record:
    def of_part(part: Part) -> Record:
        outcome = {name: of_tree(value) for name, value in vars(part.outcome).items()}
        return part._asdict() | {"outcome": outcome, "history": vars(part.history)}

    settings = labels.encoded(grid.settings)
    return grid._asdict() | {"settings": settings, "parts": [*map(of_part, parts)]}


def as_grid(result: Record) -> Grid:
    return Grid(labels.decoded(result["settings"]), *(tuple(result[n]) for n in Grid._fields[1:]))


def as_part(record: Record, **likes: Any) -> Part:
    """`likes` give some of the outcome's fields their classes back."""
    fields = {name: as_tree(node) for name, node in record["outcome"].items()}
    for name, like in likes.items() if fields["params"] is not None else ():
        fields[name] = jax.tree.structure(like).unflatten(jax.tree.leaves(fields[name]))
    return Part(**record | {"outcome": Outcome(**fields), "history": History(**record["history"])})


def of_state(tree: Any) -> Record:
    """By the paths of its leaves."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_state(record: Record, blank: Any) -> Any:
    def fits(name: str, leaf: Any) -> bool:
        found = record.get(name)
        return found is not None and (found.shape[1:], found.dtype) == (leaf.shape[1:], leaf.dtype)

    expected = of_state(blank)
    if not all(map(fits, expected, expected.values())):
        raise ValueError(
            "This checkpoint was written by another release of jaxgd, or by another fast path, "
            f"whose loop keeps another state. Resume it where it began. {OR_CONTINUE}"
        )
    return jax.tree.structure(blank).unflatten(record[name] for name in expected)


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
    if type(tree) is KeyBits:
        return {"kind": "key", "impl": tree.impl, **node}
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"kind": "dict", "keys": sorted(tree), **node}
    fields = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    origin = {"module": type(tree).__module__, "name": type(tree).__name__}
    return {"kind": "class", **origin, "fields": fields, **node}


def as_tree(node: Any, restored: Callable[[Record], Any] = lambda _: None) -> Any:
    """`restored` may give a node of a class that the folder cannot make."""
    if not isinstance(node, dict):
        return node
    if node["kind"] == "class" and (own := restored(node)) is not None:
        return own
    items = [as_tree(item, restored) for item in node["items"]]
    match node["kind"]:
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(zip(node["keys"], items, strict=True))
        case "key":
            return KeyBits(items[0], node["impl"])
        case "linear":
            return Linear(items[0], items[1], node["columns"] and tuple(node["columns"]))
    return tuple.__new__(named_tuple(node), items)


def named_tuple(node: Record) -> Any:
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
