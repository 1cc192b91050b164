"""Decides what a call leaves open. A run that is continued or resumed keeps what it had."""

from typing import Any

from jaxgd.problem.call import Conventions
from jaxgd.problem.optimizers import IN_OPTAX, SECOND_ORDER
from jaxgd.problem.options import Options
from jaxgd.results.fit import Fit
from jaxgd.results.sweep import Sweep


def conventions_of(checkpoint: Any) -> Conventions:
    if checkpoint is None:
        return Conventions()
    from jaxgd.checkpoint.folder import Folder

    stored, _ = Folder(checkpoint).newest()
    return Conventions(**stored.record["conventions"]) if stored else Conventions()


def default_optimizer(start: Any, options: Options, axes: Any, conventions: Conventions) -> str:
    def given(*names: str) -> bool:
        return any(name in axes or getattr(options, name, None) is not None for name in names)

    if isinstance(start, Fit | Sweep):
        fit = start if isinstance(start, Fit) else start[0]
        kept = fit.solver.removeprefix("proximal_")
        if kept in IN_OPTAX:  # unless its rate was bound to it, and so is lost
            return kept if "learning_rate" in fit.settings or kept == "lbfgs" else "sgd"
        if kept not in (*SECOND_ORDER, "closed_form") or given("learning_rate", "batch_size"):
            return "sgd"
        return kept if kept in ("newton", "newton_cg") else "auto"
    descends = given("learning_rate", "steps", "epochs", "batch_size", "patience")
    # These are axes of plain descent's own.
    descends |= given("momentum", "nesterov") or any("optimizer." in str(name) for name in axes)
    return "auto" if conventions.chooses_solver and not descends else "sgd"
