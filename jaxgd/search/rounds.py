"""The one search: rounds of whole sweeps, each on axes that are centred on the winner so far."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxgd.search.axes import Axis

Axes = dict[str, Axis]


class Lead(NamedTuple):
    """What a round has found."""

    settings: Mapping[str, Any]  # the winner's
    moves: Collection[str]  # the axes to centre on it
    choices: Mapping[str, Any] = {}  # for axes with no scale: those that are still worth a trial


def search(axes: Axes, run_round: Callable[[Axes], Lead | None], most: int) -> None:
    """Runs up to `most` rounds, or until one has no lead."""
    for _ in range(most):
        if (lead := run_round(axes)) is None:
            return
        axes = axes | {name: axes[name].around(lead.settings[name]) for name in lead.moves}
        axes |= {name: Axis(values, None) for name, values in lead.choices.items()}
