"""What the user asked for, for the lanes that can share one compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxgd.core.checks.inputs import open_keywords
from jaxgd.problem.options import Options


class Conventions(NamedTuple):
    """What jaxgd decides for a call. A checkpoint keeps those with which its run began."""

    chooses_solver: bool = True
    traces_integers: bool = True


@dataclass(frozen=True)
class Call:
    cost: Callable[..., Any]
    start: Any  # a pytree, a function from a key to one, or a Start
    data: tuple[Any, ...]  # one lane's
    options: Options
    all_data: tuple[Any, ...] = ()  # if lanes have their own: with `Entries` for those arrays
    each_axes: tuple[str, ...] = ()
    conventions: Conventions = dataclasses.field(default_factory=Conventions)
    swept: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a vector for each name
    # For each function's role: which of its keywords are swept, and the setting that each gets.
    routes: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    lanes: int = 1
    first_step: int = 0
    first_length: int | None = None  # the `steps` that its functions got, here or in an earlier run
    pauses: tuple[float, ...] = ()  # shares of the run after which the host must see the lanes
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)  # shared by a sweep's groups

    @property
    def rows(self) -> int:
        """Of the first data array that has any, or zero."""
        return next((leaf.shape[0] for leaf in jax.tree.leaves(self.data) if leaf.shape), 0)

    def route(self, role: str) -> Mapping[str, str]:
        return self.routes.get(role, {})

    def takes(self, keyword: str) -> bool:
        """Whether the cost leaves `keyword` for jaxgd to fill."""
        return keyword in self._unfilled

    @functools.cached_property
    def _unfilled(self) -> set[str]:
        return open_keywords(self.cost, 1 + len(self.data)).keys() - self.route("cost").keys()


def record_role(name: str) -> str:
    return f"record {name!r}"


def is_start_function(start: Any) -> bool:
    """A model can be callable too, but it is a pytree with leaves of its own."""
    return callable(start) and jax.tree_util.all_leaves([start])


def pick(route: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {keyword: settings[name] for keyword, name in route.items()}
