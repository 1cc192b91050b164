"""What `ridge_path` and `ridge_cv` return."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd.core.backend import Array, is_traced, namespace
from jaxgd.core.display import html_table
from jaxgd.core.linear import Linear, brief
from jaxgd.core.pytrees import pytree, static


@pytree
class RidgePath:
    """A model for each λ. `path[i]` is one of them.

    Attributes:
        lams: Shape (L,), in the order given.
        coef: Shape (L, d), or (L, d, k) for k targets.
        intercept: Shape (L,) or (L, k). None when the models have none.
        degrees_of_freedom: Shape (L,): the trace of the hat matrix. An intercept counts for one.
            It is NaN for a sparse matrix that is solved iteratively.
        columns: The names of the columns, if X was a data frame.
    """

    lams: Any
    coef: Any
    intercept: Any
    degrees_of_freedom: Any
    columns: tuple[str, ...] | None = static(default=None)

    def __len__(self) -> int:
        return len(self.lams)

    def __getitem__(self, i: Any) -> Linear:
        if isinstance(i, slice) or (isinstance(i, int) and not -len(self) <= i < len(self)):
            raise IndexError(f"A path of {len(self)} models has no model {i}.")
        intercept = None if self.intercept is None else self.intercept[i]
        return Linear(self.coef[i], intercept, self.columns)

    def __iter__(self) -> Iterator[Linear]:
        return (self[i] for i in range(len(self)))

    def predict(self, X: Any) -> Any:
        """Each model's predictions: shape (L, n), or (L, n, k)."""
        predictions = [model.predict(X) for model in self]
        return namespace(predictions[0]).stack(predictions)

    def __repr__(self) -> str:
        freedom = brief(self.degrees_of_freedom)
        return f"RidgePath(lams={brief(self.lams)}, degrees_of_freedom={freedom})"

    def _repr_html_(self) -> str:
        columns = {"lam": self.lams, "degrees_of_freedom": self.degrees_of_freedom}
        return html_table("RidgePath", columns | {"coef": self.coef})


@pytree
class RidgeCV:
    """The outcome of cross-validation.

    Attributes:
        lam: The λ with the lowest error; with `per_target`, shape (k,).
        lams: Shape (L,): every λ that was tried.
        errors: Shape (L,): the weighted mean squared held-out error, averaged over the targets.
            With `per_target`, shape (L, k).
        model: Fitted on all the rows at `lam`.
        groups: With `groups`, their labels in sorted order. `lam` then has a first axis for them,
            `lams` has the two bounds of each, and `errors` has only the lowest.
    """

    lam: Any
    lams: Any
    errors: Any
    model: Any
    groups: tuple[Any, ...] | None = static(default=None)

    @property
    def at_edge(self) -> bool:
        """Whether a λ is the largest that was tried, or the smallest and not zero."""
        lam, lams = np.asarray(self.lam), np.asarray(self.lams)
        low, high = lams.min(0), lams.max(0)
        return bool(((low < high) & (((lam == low) & (low > 0)) | (lam == high))).any())

    def __repr__(self) -> str:
        edge = " at the edge of lams" * (not is_traced(self.lam) and self.at_edge)
        return f"RidgeCV(lam={brief(self.lam)}{edge}, model={self.model})"

    def _repr_html_(self) -> str:
        if self.groups:
            return html_table(repr(self), {"group": self.groups, "lam": self.lam})
        return html_table(repr(self), {"lam": self.lams, "error": self.errors})


def checked_edges(cv: RidgeCV, is_given: bool) -> RidgeCV:
    """The default grid ends where a model no longer changes, so only the user's can fall short."""
    if is_given and len(cv.lams) + bool(cv.groups) > 2 and cv.at_edge:
        warnings.warn(
            f"The best λ, {brief(np.asarray(cv.lam))}, is at the edge of lams. Widen lams, or "
            "leave it out.",
            stacklevel=3,
        )
    return cv


class Presentation(NamedTuple):
    """How to present a solver's arrays, which always have an intercept and an axis of targets."""

    intercept: bool
    one_target: bool
    columns: tuple[str, ...] | None

    def model(self, coef: Array, intercept: Array) -> Linear:
        if self.one_target:
            coef, intercept = coef[..., 0], intercept.T[0]
        return Linear(coef, intercept if self.intercept else None, self.columns)

    def path(self, lams: Array, coef: Array, intercept: Array, freedom: Array) -> RidgePath:
        stack = self.model(coef, intercept)
        return RidgePath(lams, stack.coef, stack.intercept, freedom + self.intercept, self.columns)
