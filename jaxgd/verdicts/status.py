"""The verdicts on a run, and the criteria that a task sets for them."""

import enum
from typing import Any

from jaxgd.core.pytrees import pytree, static


class Status(enum.IntEnum):
    """How a run ended. The first two are healthy."""

    CONVERGED = 0
    """Within `tol` of a local minimum, or as near as the dtype can tell."""
    COMPLETED = 1
    """The steps or epochs that were asked for were taken, or `patience` or a callback ended it."""
    STALLED = 2
    """No longer improving, and not shown to be a minimum."""
    MAX_STEPS = 3
    """The budget ran out, and no other verdict applies."""
    DIVERGED = 4
    """The cost is growing without bound, whether or not it has overflowed yet."""
    NON_FINITE = 5
    """The cost or its gradient is NaN or infinite for another reason."""
    PRUNED = 6
    """Stopped because other settings did better."""

    def __str__(self) -> str:
        return self.name


# Two more codes exist only while a run is under way.
RUNNING = -1
CANDIDATE = -2  # may have converged, and waits for the certificate


def healthy(status: Any) -> Any:
    return (status == Status.CONVERGED) | (status == Status.COMPLETED)


@pytree
class Criteria:
    """All that the verdicts know of a task."""

    tol: Any  # None for a run of fixed length
    patience: Any  # None without early stopping
    eps: float = static()  # the rounding unit
    compensated: bool = static()  # updates use Kahan summation, to be able to reach `tol`
    noisy: bool = static()  # the cost differs from step to step
    adaptive: bool = static()  # an unstable learning rate is halved
    # Plain descent on a quadratic, which is stable just below a rate of 2 / the largest curvature.
    has_exact_limit: bool = static()
    stall_steps: int = static()  # the fewest without progress
    skips_bad_batches: bool = static(default=False)  # a cost that is not finite may be passed
    drifts: bool = static(default=False)  # the steps' own costs may grow by design

    @property
    def converges(self) -> bool:
        return self.tol is not None
