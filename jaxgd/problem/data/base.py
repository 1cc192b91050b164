"""What a lane sees at a step."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxgd.core.pytrees import pytree
from jaxgd.core.vectors import shapes, take
from jaxgd.problem.each import entries_in, lane_shapes
from jaxgd.problem.objective import Settings

NEVER = np.int32(2**31 - 1)


class Inputs(NamedTuple):
    """What is a lane's own. The host has them with a leading lane axis."""

    settings: Settings
    index: Any = None  # its entry in the data, which only they interpret

    @property
    def lanes(self) -> int:
        return len(self.settings["seed"])


@pytree
class Data:
    """Every lane sees all its rows at every step. Another kind overrides what differs.

    A *cursor* is the state that a kind keeps in the loop, shared by a batch's lanes.
    """

    arrays: Any
    is_sampled: ClassVar[bool] = False  # steps see different rows

    def whole(self, index: Any) -> Any:
        """The cost's data arguments, with all of one lane's rows."""
        return self.arrays

    def at(self, index: Any, cursor: Any, step: Any) -> Any:
        """Those for one step."""
        return self.whole(index)

    def map_batches(self, function: Callable[[Any], Any], index: Any) -> Any:
        """`function` on each of a fixed series of batches that covers the rows."""
        return function(self.whole(index))[None]

    def step_shapes(self) -> Any:
        """Those of `at`."""
        return lane_shapes(self.arrays)

    def example_batch(self) -> Any:
        """To stage and check the cost on. It has values if `whole` does not show them."""
        return self.step_shapes()

    def position(self, step: int) -> Any:
        """What `cursor` needs from the host, whose integers do not overflow."""

    def cursor(self, step: Any, position: Any) -> Any:
        """For a run that begins at `step`."""

    def refilled(self, cursor: Any, step: Any) -> tuple[Any, Any]:
        """A cursor that serves `step`, and the last step that it serves."""
        return cursor, NEVER

    def for_lanes(self, inputs: Inputs) -> tuple[Self, Inputs]:
        """Without what only other lanes need."""
        return self, inputs

    def lane_values(self, devices: int) -> int:
        """The memory that each lane adds."""
        return sum(math.prod(entries.array.shape[1:]) for entries in entries_in(self.arrays))


@pytree
class PerLane(Data):
    """The arrays have a leading axis, in which each lane has an entry."""

    def whole(self, index: Any) -> Any:
        return take(self.arrays, index)

    def step_shapes(self) -> Any:
        return shapes(self.arrays, drop=1)
