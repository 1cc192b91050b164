"""Plots against ridge's λ."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgd.plot import style


def ridge_path(path: Any, *, names: Sequence[str] | None = None, ax: Any = None) -> Any:
    """Each coefficient of a `ridge_path` against λ. Of many, the largest are named.

    `names` are the columns', which a path fitted on a data frame knows already.
    """
    order = np.argsort(path.lams)
    lams, coef = np.asarray(path.lams)[order], np.asarray(path.coef)[order]
    own: Sequence[str] = path.columns or [f"column {i}" for i in range(coef.shape[1])]
    names = own if names is None else names
    if len(names) != coef.shape[1]:
        raise ValueError(f"There are {len(names)} names for {coef.shape[1]} columns.")
    targets = [f", target {k}" for k in range(coef.shape[2])] if coef.ndim == 3 else [""]
    labels = [style.text(f"{name}{target}") for name in names for target in targets]
    coef, ax = coef.reshape(len(lams), -1), _lam_axes(ax, lams)
    named, rest = np.split(np.argsort(-abs(coef).max(0), kind="stable"), [style.MOST_NAMED])
    for i, column in enumerate(named):
        look = style.series(i) | {"markevery": max(1, len(lams) // 8)}
        ax.plot(lams, coef[:, column], label=labels[column], **look)
    if len(rest):
        lines = ax.plot(lams, coef[:, rest], color=style.GREY, linewidth=0.5, alpha=0.5, zorder=1)
        lines[0].set_label(f"{len(rest):,} more")
    ax.set_ylabel("coefficient")
    style.legend(ax, outside=True)
    return ax


def ridge_cv(cv: Any, *, ax: Any = None) -> Any:
    """The held-out error of a `ridge_cv` against λ, with the chosen λ marked."""
    if cv.groups:
        raise ValueError("With groups there is no grid of λ to draw: read cv.lam and cv.errors.")
    order = np.argsort(cv.lams)
    lams, errors = np.asarray(cv.lams)[order], np.asarray(cv.errors)[order].reshape(len(order), -1)
    ax, several = _lam_axes(ax, lams), errors.shape[1] > 1
    for k, (curve, lam) in enumerate(zip(errors.T, np.ravel(cv.lam), strict=True)):
        name = f"target {k}: " * several + f"best λ = {lam:.4g}"
        look = style.series(k) | {"markevery": max(1, len(lams) // 40)}
        ax.plot(lams, curve, label=name if k < style.MOST_NAMED else None, **look)
        error = curve[abs(lams - lam).argmin()]
        ax.plot(lam, error, "*", color="white", mec="black", markersize=12)
    ax.set(yscale="log" if style.spans_decades(errors) else "linear")
    ax.set_ylabel("mean squared held-out error")
    style.legend(ax)
    return ax


def _lam_axes(ax: Any, lams: np.ndarray) -> Any:
    ax, positive = style.axes(ax), lams[lams > 0]
    if len(positive) == len(lams):
        ax.set_xscale("log")
    elif len(positive):
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
    ax.set_xlabel("λ")
    return ax
