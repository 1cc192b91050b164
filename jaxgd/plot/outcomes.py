"""How each lane of a sweep ended, as one number."""

from typing import Any

import numpy as np

from jaxgd.plot import style
from jaxgd.results.sweep import Sweep
from jaxgd.verdicts.status import Status


def outcome_of(runs: Sweep, outcome: Any) -> tuple[str, np.ndarray]:
    """Its name, and its value in each lane: NaN where there is none to speak of."""
    if not isinstance(runs, Sweep):
        raise TypeError(f"This plot takes the result of jaxgd.sweep, not {runs!r:.60}.")
    known = {"score": runs.score, "steps": runs.steps, "cost": runs.cost}
    known = {name: values for name, values in known.items() if values is not None}
    if outcome is None:
        converged = (runs.status == Status.CONVERGED).any()
        outcome = "score" if "score" in known else "steps" if converged else "cost"
    named = isinstance(outcome, str)
    name, values = (outcome, known.get(outcome, 0)) if named else ("outcome", outcome)
    if np.shape(values) != (len(runs),):
        raise ValueError(
            f"outcome is one of {list(known)}, or a number for each of the {len(runs):,} lanes, "
            f"not {outcome!r:.60}."
        )
    # A run that was cut short took few steps, but that is not to its credit.
    lost = ~runs.healthy if name == "steps" else np.isin(runs.status, style.FAILED)
    values = np.asarray(values, float)
    return name, np.where(lost | np.isinf(values), np.nan, values)
