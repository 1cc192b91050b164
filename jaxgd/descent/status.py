"""The verdicts on a run."""

import enum
from typing import Any


class Status(enum.IntEnum):
    """How a run ended. The first two are healthy."""

    CONVERGED = 0
    """Within `tol` of a local minimum, or as near as the dtype can tell."""
    COMPLETED = 1
    """The steps or epochs that were asked for were taken, or `patience` ran out."""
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
HOPEFUL = -2  # may have converged, and waits for the certificate


def healthy(status: Any) -> Any:
    return (status == Status.CONVERGED) | (status == Status.COMPLETED)
