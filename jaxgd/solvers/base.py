"""What the loop asks of a solver."""

from typing import Any, NamedTuple, Protocol

from jaxgd.core.tracing.staging import Staged
from jaxgd.problem.objective import BoundCost, Settings


class Update(NamedTuple):
    change: Any  # to add to the parameters
    state: Any
    value: Any  # the cost before the change
    rate: Any  # of the proximal step that follows it
    params: Any = None  # in place of those two: the next parameters, which are feasible
    model_state: Any = None  # as the cost returned it


class Progress(NamedTuple):
    """What a second-order solver knows of its way to a minimum."""

    settled: Any  # its last step was too short to matter
    curvature: Any  # about the largest


class Solver:
    """A pytree dataclass, on one lane. It overrides `init`, `step`, and whatever else differs."""

    needs_value = property(lambda self: True, doc="Whether a step reads the cost's value.")
    skips_non_finite = property(lambda self: False, doc="Whether it can skip a step with NaN.")
    has_line_search = property(lambda self: False)
    is_second_order = property(lambda self: False, doc="Whether it needs few steps, each costly.")
    matrix_size = property(lambda self: 0, doc="Of the largest that a step factorises.")
    operations = property(lambda self: 0, doc="Roughly, in a step, beyond one gradient.")
    state_shapes = property(lambda self: None)

    def init(self, params: Any, settings: Settings) -> Any:
        """The first state."""
        raise NotImplementedError

    def step(self, cost: BoundCost, params: Any, state: Any) -> Update:
        """It takes what it needs from `cost`: the value, the gradient or curvature."""
        raise NotImplementedError

    def progress(self, state: Any) -> Progress | None:
        """`state` may have a lane axis."""

    def held(self, state: Any, last: Any) -> Any:
        """`state`, with any schedule where it was for the step before the state `last`."""
        return state

    def continued(self, state: Any, params: Any) -> Any:
        """The state to go on with, from that of a result."""
        return state

    def readers(self, params: Any) -> list[tuple[Staged, Any]]:
        """Its staged functions that take the settings, each with its arguments before them."""
        return []


class Method(Protocol):
    """A solver as a call names it, before it is staged for a cost."""

    @property
    def rate(self) -> Any:
        """The lanes' "learning_rate": None, "auto", a number or a vector."""

    @property
    def is_plain_descent(self) -> bool: ...

    def name(self, params: Any, cost: BoundCost) -> str:
        """For `fit.solver`."""
        ...

    def stage(self, params: Any, cost: BoundCost) -> Solver: ...

    def definition(self, params: Any, settings: Settings) -> Any:
        """A pytree that tells it from any other method, and holds nothing of jaxgd's own code."""
