"""Bounds, and the curvature along the constraints that are active."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.core.backend import Array, Operator, is_traced, namespace, xp
from jaxgd.core.linear import named_like
from jaxgd.core.pytrees import pytree
from jaxgd.core.vectors import flatten, is_complex


@pytree
class Box:
    """The projection onto bounds. Each is a pytree like the parameters, whose leaves broadcast."""

    low: Any
    high: Any

    def __call__(self, params: Any) -> Any:
        def clip(w: Array, low: Array, high: Array) -> Array:
            # On a bound, `jnp.clip` would have a derivative of a half.
            return jnp.where((w < low) | (low == high), low, jnp.where(w > high, high, w))

        return jax.tree.map(clip, params, self.low, self.high)


def flat_like(tree: Any, like: Any) -> Array:
    """A pytree whose leaves broadcast to those of `like`, with an entry for each parameter."""
    return flatten(jax.tree.map(lambda x, leaf: jnp.broadcast_to(x, leaf.shape), tree, like))


def read_bounds(bounds: Any, like: Any) -> Box:
    if any(map(is_complex, jax.tree.leaves(like))):
        raise ValueError("Complex numbers have no order, so bounds cannot hold them: use project=.")
    box = Box(*map(_side, bounds, (-np.inf, np.inf), (like, like)))
    if not is_traced(box) and (found := _first(lambda a, b: ~(a <= b), box.low, box.high)):
        name, low, high = found
        raise ValueError(
            f"The bounds of {name} are {low} and {high}, which cross: bounds is (low, high), with "
            "-inf or inf for an open side."
        )
    return box


def refuse_start_outside(box: Box, params: Any) -> None:
    """`params` may have a leading lane axis."""
    if is_traced((box, params)):
        return
    for side, bound, beyond in (("lower", box.low, np.less), ("upper", box.high, np.greater)):
        if found := _first(beyond, params, bound):
            raise ValueError(
                f"{found[0]} is {found[1]}, which is outside its {side} bound of {found[2]}: "
                "start within the bounds."
            )


def _side(given: Any, unbounded: float, like: Any) -> Any:
    def converted(bound: Any, leaf: Any) -> Array:
        bound = unbounded if bound is None else bound
        bound = (jnp if is_traced(bound) else np).asarray(bound).astype(leaf.dtype)
        return namespace(bound).broadcast_to(bound, leaf.shape) if bound.ndim else bound

    def spread(bound: Any, part: Any) -> Any:
        """One number serves a whole subtree, and any sequence a tuple or a list."""
        if jax.tree_util.all_leaves([part]):
            return converted(bound, part)
        if bound is None or (jax.tree_util.all_leaves([bound]) and not np.ndim(bound)):
            return jax.tree.map(lambda leaf: converted(bound, leaf), part)
        if type(part) in (tuple, list) and not isinstance(bound, dict):
            bound = type(part)(bound)
        children, node = jax.tree.flatten(part, is_leaf=lambda child: child is not part)
        return node.unflatten(map(spread, node.flatten_up_to(named_like(bound, part)), children))

    try:
        return spread(given, like)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "Each of the bounds is a number or is shaped like the start, "
            f"{jax.tree.map(lambda leaf: leaf.shape, like)}, which {given!r:.60} is not."
        ) from error


def _first(fails: Any, *trees: Any) -> tuple[str, Any, Any] | None:
    """The name of the first entry on which two pytrees fail a test, and their values there."""
    for (path, a), b in zip(jax.tree.leaves_with_path(trees[0]), jax.tree.leaves(trees[1])):  # noqa: B905
        a, b = np.broadcast_arrays(a, b)
        if (wrong := np.asarray(fails(a, b))).any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            return f"start{jax.tree_util.keystr(path)}{list(at) or ''}", a[at], b[at]
    return None


def nudged(w: Array, change: Array) -> Array:
    """`w + change`, moved by a rounding unit where that would be `w` itself."""
    least = 2 * np.finfo(w.dtype).eps * abs(w)
    return w + xp.sign(change) * xp.maximum(abs(change), least)


def lagrangian(hessian: Operator, free: Operator, rate: Any, across: Operator) -> Operator:
    """The Hessian with the constraint's own curvature, in the free directions, and else `across`.

    `free` is the Jacobian P of a proximal step at this rate. Along a constraint of curvature S it
    is `(1 + rate S)⁻¹`, so `P (1 - P) / rate` is `P S P`. Across the constraint it is zero.
    """

    def times(v: Array) -> Array:
        held = v - free(v)
        normal = lax.fori_loop(0, 3, lambda _, u: u - free(u), held)
        return free(hessian(v - held) + held / rate) + across(normal)

    return times
