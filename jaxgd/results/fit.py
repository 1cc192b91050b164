"""What `minimize` returns, and what it raises."""

from typing import Any

from jaxgd.core.display import html_record
from jaxgd.core.keys import bits_as_keys
from jaxgd.core.linear import brief
from jaxgd.core.pytrees import pytree, static
from jaxgd.loop.ending.outcome import Outcome
from jaxgd.results.history import History
from jaxgd.verdicts.status import Status


@pytree
class Fit(Outcome):
    """One run. Pass it as the start of `minimize` or `sweep` to continue it.

    Attributes:
        history: The cost and the metrics along the way.
        path: Which code ran: "loop" for the ordinary loop, or the name of a fast path.
        solver: "closed_form", "gauss_newton", "newton" or "newton_cg", after "proximal_" with `l1`
            or `project`. Or the name of optax's function, or "optax" for any other optimizer.
        edges: The axes of its sweep on which it has the lowest or the highest value.
    """

    history: History
    path: str = static()
    solver: str = static()
    edges: tuple[str, ...] = static(default=())

    @property
    def at_edge(self) -> bool:
        """Whether it lies on the edge of its sweep's grid, where better settings may lie beyond."""
        return bool(self.edges)

    def __repr__(self) -> str:
        status, shown = self._shown()
        parts = [f"{name}={brief(value)}" for name, value in shown.items()]
        return f"Fit({status}, {', '.join(parts)}, solver={self.solver!r}, path={self.path!r})"

    def _repr_html_(self) -> str:
        status, shown = self._shown()
        return html_record(f"Fit: {status}", shown | {"solver": self.solver, "path": self.path})

    def _shown(self) -> tuple[str, dict[str, Any]]:
        status = self.status.name if isinstance(self.status, Status) else brief(self.status)
        shown = {"steps": self.steps, "cost": self.cost, "score": self.score}
        shown |= {f"{n}_setting" if n in shown else n: v for n, v in self.settings.items()}
        return status, {name: value for name, value in shown.items() if value is not None}


Fit.__doc__ = f"{Fit.__doc__}".rstrip() + f"{Outcome.__doc__}".partition("Attributes:")[2]


def fit_of(outcome: Outcome, axes: dict[str, Any], *rest: Any) -> Fit:
    """Of one lane on the host, which has these values of its axes."""
    settings = {name: float(value) for name, value in outcome.settings.items()}
    settings |= {n: v for n, v in axes.items() if n not in settings or isinstance(v, float)}
    plain = {"status": Status(outcome.status), "steps": int(outcome.steps), "settings": settings}
    best_step = None if outcome.best_step is None else int(outcome.best_step)
    plain |= {"seed": int(outcome.seed), "best_step": best_step}
    plain["model_state"] = bits_as_keys(outcome.model_state)
    return Fit(*(vars(outcome) | plain).values(), *rest)


class ConvergenceError(RuntimeError):
    """A run was not healthy. `result` holds it."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class RunError(RuntimeError):
    """A run's stream or callback failed. `result` holds the work so far, which can be continued."""

    result: Any = None

    @classmethod
    def of(cls, culprit: str, cause: Exception) -> "RunError":
        error = cls(f"{culprit} raised {cause!r:.200}.")
        error.__cause__ = cause
        return error


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `result` holds the work so far."""

    def __init__(self, result: Any) -> None:
        super().__init__(
            "stopped. This exception's .result holds the work so far; "
            "at a prompt or in a notebook, that is sys.last_value.result."
        )
        self.result = result
