"""`jaxgd fit` and `jaxgd sweep`."""

import functools
from argparse import Namespace
from typing import Any

import numpy as np

import jaxgd
from jaxgd.cli.commands.problems import TableProblem, least_squares, logistic
from jaxgd.cli.design import Table
from jaxgd.cli.writing import text
from jaxgd.cli.writing.output import Printout, by_name
from jaxgd.core.checks.inputs import bound_keywords
from jaxgd.problem.optimizers import IN_OPTAX
from jaxgd.results.fit import Fit
from jaxgd.verdicts.status import Status, healthy

_SGD = "sgd", "momentum", "nesterov"
_PROBLEMS = {"squared": least_squares, "logistic": logistic}
_MOST_STEPS, _MOST_WORK = 10**7, 2e11  # by default; work is in multiplications


def fit(table: Table, arguments: Namespace) -> Printout:
    problem = _PROBLEMS[arguments.loss](table, arguments.lam)
    rate = arguments.learning_rate or ("auto" if arguments.optimizer in _SGD else None)
    options = _options(problem, arguments, lanes=1, least=100_000)
    run = jaxgd.minimize(*problem.arguments, learning_rate=rate, check=False, **options)
    if not healthy(run.status):
        raise ValueError(f"{_outcome(run, arguments)}. {_remedy(problem, arguments, run.status)}")

    draw = functools.partial(_draw, jaxgd.plot.cost, run, problem, arguments)
    models, facts = _results(table, problem, arguments, run, "descent")
    parts = [
        f"{_heading(table, problem, arguments)}\n{_outcome(run, arguments)}.",
        text.coefficients(table.features, models),
        _quality(facts),
    ]
    sheet = text.coefficient_rows(table.features, models)
    return Printout(models["descent"], "\n\n".join(parts), facts, sheet, draw)


def sweep(table: Table, arguments: Namespace) -> Printout:
    problem = _PROBLEMS[arguments.loss](table, arguments.lam)
    low, high, count = (0.01, 100, 33) if problem.classes else (1e-4, 10, 128)
    rates = arguments.rates or np.geomspace(low, high, count)
    options = _options(problem, arguments, lanes=len(rates), least=10_000)
    runs = jaxgd.sweep(*problem.arguments, learning_rate=rates, history=False, **options)
    if not runs.healthy.any():
        remedy = _remedy(problem, arguments, Status(runs.status[0]))
        raise ValueError(f"No rate converged. {text.tally(runs)} {remedy}")

    draw = functools.partial(_draw, jaxgd.plot.rates, runs, problem, arguments)
    best = runs.best
    models, facts = _results(table, problem, arguments, best, "best run")
    columns = runs.columns() | {"cost": runs.cost * problem.cost_unit}
    rows = list(zip(*columns.values(), strict=True))
    facts |= {"runs": [dict(zip(columns, row, strict=True)) for row in rows]}
    edge = " It is at the edge of the grid: widen --rates." * best.at_edge
    parts = [
        _heading(table, problem, arguments),
        text.ladder(runs, facts["max_stable_rate"]),
        f"The best: {_outcome(best, arguments)}.{edge}",
        text.coefficients(table.features, models),
        _quality(facts),
    ]
    with np.errstate(all="ignore"):
        lanes = problem.units.restore(runs.params)
    values = np.where(runs.healthy[:, None], np.column_stack([lanes.coef, lanes.intercept]), np.nan)
    sheet = [[*columns, *table.features, text.INTERCEPT]]
    sheet += [[*row, *model] for row, model in zip(rows, values, strict=True)]
    return Printout(models["best run"], "\n\n".join(parts), facts, sheet, draw)


def _options(problem: TableProblem, arguments: Namespace, lanes: int, least: int) -> dict[str, Any]:
    optimizer = arguments.optimizer
    if arguments.steps:
        return {"optimizer": optimizer, "steps": arguments.steps}
    budget = least
    if problem.exact and optimizer in _SGD:
        # Correlated columns slow descent in proportion to the condition number, so allow for it.
        curvatures = problem.exact.eigenvalues[problem.exact.eigenvalues > 0]
        needed = (20 if lanes == 1 else 10) * curvatures[-1] / curvatures[0]
        affordable = _MOST_WORK / (lanes * len(curvatures) ** 2)
        budget = max(least, int(min(needed, affordable, _MOST_STEPS)) // least * least + least)
    return {"optimizer": optimizer, "max_steps": arguments.max_steps or budget}


def _limit(problem: TableProblem, arguments: Namespace, run: Fit | None = None) -> float | None:
    """The rate above which the optimizer cannot settle at the minimum, if theory gives one."""
    if problem.exact and arguments.optimizer in _SGD:
        return float(problem.exact.stability_limit(**bound_keywords(IN_OPTAX[arguments.optimizer])))
    if arguments.optimizer == "sgd" and run and run.status is Status.CONVERGED:
        return 2 / float(jaxgd.analytic.sharpness(problem.cost, run.params, problem.X, problem.y))
    return None


def _results(
    table: Table, problem: TableProblem, arguments: Namespace, run: Fit, name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The models to show, by name, and the facts for JSON."""
    models = {name: problem.units.restore(run.params)}
    facts = {option: getattr(arguments, option) for option in ("loss", "lam", "optimizer")} | {
        "learning_rate": run.settings.get("learning_rate"),
        "max_stable_rate": _limit(problem, arguments, run),
        "status": run.status.name,
        "steps": run.steps,
        "cost": float(run.cost) * problem.cost_unit,
    }
    if problem.closed_form is None:
        right = (np.asarray(run.params.predict(problem.X)) > 0) == problem.y
        return models, facts | {"classes": problem.classes, "accuracy": right.mean()}
    facts |= {"rmse": table.error(models[name]), "closed_form": by_name(table, problem.closed_form)}
    facts["r2"] = table.r_squared(facts["rmse"])
    return models | {"closed form": problem.closed_form}, facts


def _draw(plot: Any, runs: Any, problem: TableProblem, arguments: Namespace, figure: Any) -> None:
    """With what theory predicts, where it does."""
    if problem.exact and arguments.optimizer in _SGD:
        plot = functools.partial(
            plot, exact=problem.exact, **bound_keywords(IN_OPTAX[arguments.optimizer])
        )
    ax = plot(runs, ax=figure.subplots())
    if problem.exact and "step" not in ax.get_ylabel():
        ax.set_ylabel(f"{ax.get_ylabel()}, with the target standardised")


def _heading(table: Table, problem: TableProblem, arguments: Namespace) -> str:
    lines = [text.heading(problem.title, table.target, table.rows)]
    if problem.classes:
        low, high = problem.classes
        lines.append(f"The model gives the log-odds of {high!r} against {low!r}.")
    lines.append(f"Penalty {arguments.lam:g}. It and the rates apply to standardised features.")
    if problem.exact and not problem.exact.eigenvalues[0]:
        lines.append(
            "Some features are constant or repeat others: of the best models, this is the shortest."
        )
    return "\n".join(lines)


def _outcome(run: Fit, arguments: Namespace) -> str:
    rate = run.settings.get("learning_rate")
    verdict = "had not converged" if run.status is Status.MAX_STEPS else text.verdict(run.status)
    at = f" at rate {rate:.6g}" if rate else ""
    return f"{arguments.optimizer}{at} {verdict} after {run.steps:,} steps"


def _quality(facts: dict[str, Any]) -> str:
    if "rmse" in facts:
        return text.errors(facts)
    return f"Cost {facts['cost']:.6g}. It classifies {facts['accuracy']:.1%} of these rows rightly."


def _remedy(problem: TableProblem, arguments: Namespace, status: Status) -> str:
    flag = "--rates" if arguments.command == "sweep" else "--learning-rate"
    if status in (Status.DIVERGED, Status.NON_FINITE):
        limit = _limit(problem, arguments)
        return f"Lower {flag}" + (f": the limit is {limit:.6g}." if limit else ".")
    if problem.classes and not arguments.lam:
        return (
            "If the features separate the classes, there is no minimum without a penalty: "
            "pass --lam 1. Otherwise raise --max-steps."
        )
    if arguments.optimizer == "lbfgs":  # its line search sets the steps
        if status is Status.STALLED:
            return "Add a penalty with --lam, or pass --steps."
        return "Raise --max-steps, or add a penalty with --lam."
    if status is Status.STALLED:
        instead = " in place of --max-steps" * bool(arguments.max_steps)
        return f"It may be bouncing around the minimum: lower {flag}, or pass --steps{instead}."
    return f"Raise --max-steps or {flag}, add a penalty with --lam, or pass --optimizer lbfgs."
