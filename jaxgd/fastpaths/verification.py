"""Every kernel proves itself where it runs: it is compiled, and compared with plainer code."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.core.tracing.graphs import UnsupportedError
from jaxgd.core.tuning import tuning
from jaxgd.loop.state import Lanes

KEPT = 64

Nudge = Callable[[Any], Any]
"""Adds a random error of the size of rounding to an array of floats."""


class MismatchError(Exception):
    """A kernel's results are not those of the code that it stands in for."""


def verified[Kernel](name: str, key: Any, build: Callable[[], Kernel]) -> Kernel | None:
    """`build()`, which compiles and checks a kernel, once for each key. None leaves it to XLA."""
    if not (found := remembered((name, setting(), key))):
        found.append(_built(name, build))
    return found[0]


def _built[Kernel](name: str, build: Callable[[], Kernel]) -> Kernel | None:
    try:
        return build()
    except UnsupportedError:
        return None
    except MismatchError as error:
        cause = f"disagrees with {error}"
    except Exception as error:  # neither compiler has one type for its failures
        cause = f"failed to compile ({type(error).__name__}: {' '.join(str(error).split()):.300})"
    warnings.warn(
        f"jaxgd's {name} kernel for this problem {cause}, so XLA runs in its place. The results "
        "are right, but slower. Please report it, with the output of `jaxgd check`.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def setting() -> Any:
    """What else a kernel depends on."""
    return tuning(), jax.dtypes.canonicalize_dtype(float)


def signature(tree: Any, drop: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[
        (leaf.shape[drop:], leaf.dtype) if hasattr(leaf, "dtype") else None for leaf in leaves
    ]


@functools.lru_cache(maxsize=KEPT)
def remembered(key: Any) -> list[Any]:
    return []


def away_from_zero(lanes: Lanes) -> Lanes:
    """At zero, where many runs start, most of a gradient may vanish."""
    rng = np.random.default_rng(0)

    def moved(x: Any) -> Any:
        zeros = (x == 0) & (x.dtype.kind == "f")
        return np.where(zeros, rng.uniform(0.01, 0.1, x.shape).astype(x.dtype), x)

    params, state = jax.tree.map(moved, (lanes.current.params, lanes.current.state))
    return lanes._replace(current=lanes.current._replace(params=params, state=state))


def agrees(
    results: Sequence[Any], reference: Callable[[Nudge | None], Sequence[Any]], slack: Any = 0
) -> bool:
    """To rounding, or to what random errors of that size do to the `reference`'s results.

    `slack` is a further error to allow, for all the results or for each.
    """
    expected = reference(None)
    errors = np.array([*map(distance, results, expected)])
    allowed = np.array([*map(_rounding, expected)], float) + slack
    for seed in range(4):
        if (errors <= allowed).all():
            break
        noisy = reference(functools.partial(_nudged, np.random.default_rng(seed)))
        allowed += 8 * np.array([*map(distance, noisy, expected)])
    return bool((errors <= allowed).all())


def distance(x: Any, y: Any) -> float:
    same = (x == y) | ((x != x) & (y != y))
    apart = np.where(same, 0, abs(x.astype(float) - y.astype(float)))
    return float(np.nan_to_num(apart, nan=np.inf, posinf=np.inf).max())


def _rounding(x: Any) -> float:
    if x.dtype.kind != "f":
        return 0
    kind = np.finfo(x.dtype)
    return 64 * kind.eps * abs(x).max(where=np.isfinite(x), initial=0) + kind.tiny / kind.eps


def _nudged(rng: np.random.Generator, x: Any) -> Any:
    units = rng.integers(-8, 9, x.shape, np.int8).astype(x.dtype)
    return np.asarray(x * (1 + np.finfo(x.dtype).eps * units))
