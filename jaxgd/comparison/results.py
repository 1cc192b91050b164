"""What `compare` returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd.core.display import cell, frame, html_table
from jaxgd.core.pytrees import pytree, static
from jaxgd.results.history import History

_FIGURES = (
    *("steps", "predicted_steps", "gradients", "seconds"),
    *("contraction", "predicted_contraction", "best_contraction", "error"),
)


@pytree
class Standing:
    """One optimizer, at the best settings that were found for it. A figure with no value is NaN.

    Attributes:
        settings: Those settings: `optimizer(**settings)` makes it.
        steps: The steps to the target error, or infinity if it did not get there.
        gradients: The gradients that those steps took, line searches included.
        seconds: The time of a compiled `minimize` of those steps, with no fast path.
        contraction: The factor by which a step shrank the error, once the run was under way.
        predicted_steps: For `optax.sgd` on a quadratic: the exact steps at these settings.
        predicted_contraction: For `optax.sgd`: the factor in the long run, at these settings.
        best_contraction: And the smallest that any settings give its method.
        error: The relative error where it ended.
        history: Its cost and its "error", at up to 255 steps.
        edges: The settings whose best value was still on the grid's edge when tuning ended.
        seed_steps, seed_seconds: With a target score, each seed's steps and seconds. `steps` and
            `seconds` are then their medians, `error` is that of the lowest scores, and `history`
            has each seed's "score".
    """

    name: str = static()
    settings: dict[str, Any]
    steps: float
    gradients: float
    seconds: float
    contraction: float
    predicted_steps: float
    predicted_contraction: float
    best_contraction: float
    error: float
    history: History
    edges: tuple[str, ...] = static()
    seed_steps: Any = None
    seed_seconds: Any = None

    @property
    def reached(self) -> bool:
        return self.steps < np.inf

    def __repr__(self) -> str:
        shown = {"steps": self.steps, "contraction": self.contraction, **self.settings}
        return f"Standing({self.name!r}, {', '.join(f'{n}={cell(v)}' for n, v in shown.items())})"


@pytree
class Comparison:
    """Optimizers in order, fewest steps first. Index it by name or by rank.

    Attributes:
        measure: What the error is, as a share of the start's: the "distance" to the minimizer, or
            the "gap" in cost above the minimum. Or else it is the "score" itself.
    """

    standings: tuple[Standing, ...]
    target: float
    problem_name: str = static()
    measure: str = static(default="distance")

    @property
    def best(self) -> Standing:
        if not self[0].reached:
            measure = "a score" if self.measure == "score" else "an error"
            raise ValueError(
                f"No optimizer reached {measure} of {self.target:g}; the lowest was "
                f"{self[0].error:.3g}. Raise max_steps or the target, or turn on float64."
            )
        return self[0]

    def __len__(self) -> int:
        return len(self.standings)

    def __iter__(self) -> Iterator[Standing]:
        return iter(self.standings)

    def __getitem__(self, key: int | str) -> Standing:
        if isinstance(key, str):
            return {standing.name: standing for standing in self}[key]
        return self.standings[key]

    def table(self, backend: str | None = None) -> Any:
        """A data frame with a row for each optimizer."""
        return frame(self.columns(), backend)

    def columns(self) -> dict[str, np.ndarray]:
        """The table as a dict of arrays."""
        figures = {name: np.array([getattr(s, name) for s in self], float) for name in _FIGURES}
        settings = [
            ", ".join(
                f"{n}={cell(v)}{' (at edge)' * (n in s.edges)}" for n, v in s.settings.items()
            )
            for s in self
        ]
        figures = self._over_seeds() if self.measure == "score" else figures
        names = np.array([standing.name for standing in self])
        return {"optimizer": names, **figures, "settings": np.array(settings)}

    def _over_seeds(self) -> dict[str, np.ndarray]:
        figures = {}
        for name in ("steps", "seconds"):
            each = np.array([getattr(standing, f"seed_{name}") for standing in self])
            figures[name] = np.array([getattr(standing, name) for standing in self])
            figures |= {f"{name}_min": each.min(1), f"{name}_max": each.max(1)}
        reached = np.array([np.isfinite(standing.seed_steps).sum() for standing in self])
        return figures | {"reached": reached, "score": np.array([s.error for s in self])}

    def _shown_over_seeds(self) -> tuple[str, dict[str, list[str]]]:
        table, seeds = self.columns(), len(self[0].seed_steps)

        def spread(name: str, unit: float, form: str) -> list[str]:
            rows = zip(*(unit * table[name + end] for end in ("", "_min", "_max")), strict=True)
            text = "{:{f}} ({:{f}} to {:{f}})".format
            return [text(*row, f=form) if row[0] < np.inf else "-" for row in rows]

        return f"{self.problem_name}: to a score of {self.target:g}, over {seeds} seeds", {
            "optimizer": table["optimizer"].tolist(),
            "median steps (range)": spread("steps", 1, ",.0f"),
            "median ms (range)": spread("seconds", 1e3, ",.1f"),
            "reached": [f"{count} of {seeds}" for count in table["reached"]],
            "lowest score": [*map(cell, table["score"])],
            "settings": table["settings"].tolist(),
        }

    def _shown(self) -> tuple[str, dict[str, list[str]]]:
        """A title and a narrow table."""
        if self.measure == "score":
            return self._shown_over_seeds()

        def missed(error: float) -> str:
            return f"ended at {error:.1e}" if error < np.inf else "failed"

        def beside(measured: float, predicted: float, form: str) -> str:
            shown = format(measured, form) if np.isfinite(measured) else "-"
            return shown + ("" if np.isnan(predicted) else f" ({predicted:{form}})")

        goal = f"error of {self.target:g}"
        if self.measure == "gap":
            goal = f"gap in cost of {self.target:g}, because the minimum is flat or not unique"
        return f"{self.problem_name}: to a relative {goal}", {
            "optimizer": [s.name for s in self],
            "steps (exact)": [
                beside(s.steps, s.predicted_steps, ",.0f") if s.reached else missed(s.error)
                for s in self
            ],
            "gradients": [beside(s.gradients, np.nan, ",.0f") for s in self],
            "ms": [beside(1e3 * s.seconds, np.nan, ",.1f") for s in self],
            "contraction (best in theory)": [
                beside(s.contraction, s.best_contraction, ".5f") for s in self
            ],
            "settings": self.columns()["settings"].tolist(),
        }

    def __repr__(self) -> str:
        title, columns = self._shown()
        columns = [[name, *cells] for name, cells in columns.items()]
        padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
        return "\n".join([title, *("  ".join(row).rstrip() for row in zip(*padded, strict=True))])

    def _repr_html_(self) -> str:
        return html_table(*self._shown())
