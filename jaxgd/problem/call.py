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
    maps_files: bool = True  # or else a memory map is loaded whole


@dataclass(frozen=True)
class Call:
    cost: Callable[..., Any]
    start: Any  # a pytree, a function from a key to one, or a Start
    data: tuple[Any, ...]  # one lane's; of a memory map, only the shape
    options: Options
    all_data: tuple[Any, ...] = ()  # if some arrays are `Entries` or `Mapped`
    stream: Any = None  # its `BatchSource`, whose first batch is `data`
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

    def asks(self, role: str, name: str) -> bool:
        """Whether the function in this role leaves `name` for jaxgd to fill, with no default."""
        function, taken = self.functions.get(role, (None, 0))
        parameter = function and open_keywords(function, taken).get(name)
        required = parameter is not None and parameter.default is parameter.empty
        return required and name not in self.route(role)

    @property
    def drifts(self) -> bool:
        """Whether the cost may grow from step to step by design."""
        return self.stream is not None or self.asks("cost", "step")

    @functools.cached_property
    def functions(self) -> dict[str, tuple[Callable[..., Any], int]]:
        """Each function by its role, with the number of arguments that it gets by position."""
        options = self.options
        starts = {"start": self.start, "model_state": options.model_state}
        found = {
            "cost": (self.cost, 1 + len(self.data)),
            **{role: (f, 1) for role, f in starts.items() if is_start_function(f)},
            "optimizer": (options.optimizer, 0),
            "score": (options.score, 1),
            **{record_role(name): (f, 1) for name, f in (options.record or {}).items()},
        }
        return {role: pair for role, pair in found.items() if callable(pair[0])}

    @property
    def observers(self) -> list[str]:
        """The roles of the score and the records."""
        return ["score", *map(record_role, self.options.record or ())]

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
