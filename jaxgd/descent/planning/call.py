"""What the user asked for, as `minimize` and each group of a sweep hand it on."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxgd.core.checks.inputs import declares
from jaxgd.descent.planning.options import Options


@dataclass(frozen=True)
class Call:
    """Runs that can share one compiled loop."""

    cost: Callable[..., Any]
    start: Any  # a pytree, a function from a key to one, or a Start
    data: tuple[Any, ...]
    options: Options
    swept: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a vector for each name
    # For each function's role: which of its keywords are swept, and the setting that each gets.
    routes: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    lanes: int = 1
    first_step: int = 0
    inherited: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a continued lane's
    first_length: int | None = None  # the `steps` that its functions got, here or in an earlier run
    pauses: tuple[float, ...] = ()  # shares of the run after which the host must see the lanes

    def route(self, role: str) -> Mapping[str, str]:
        return self.routes.get(role, {})

    def takes(self, keyword: str) -> bool:
        """Whether the cost leaves `keyword` for jaxgd to fill."""
        unrouted = keyword not in self.route("cost")
        return unrouted and declares(self.cost, keyword, 1 + len(self.data))


def record_role(name: str) -> str:
    return f"record {name!r}"


def is_start_function(start: Any) -> bool:
    """A model can be callable too, but it is a pytree with leaves of its own."""
    return callable(start) and jax.tree_util.all_leaves([start])


def pick(route: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {keyword: settings[name] for keyword, name in route.items()}
