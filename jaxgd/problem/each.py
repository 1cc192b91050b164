"""`each`: a start or a data argument with an entry for each lane."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxgd.core.arrays import as_array
from jaxgd.core.checks.inputs import as_argument, as_params, data_names, is_list_of_values
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.vectors import shapes


@dataclasses.dataclass(frozen=True, eq=False)
class Each:
    value: Any
    axis: str


def each(value: Any, axis: str = "each") -> Each:
    """Marks a start or a data argument of `sweep`, whose leading axis runs over lanes.

    Args:
        value: An array or a pytree of them, or a list with an entry for each lane.
        axis: Arguments with one name move together, and that axis is crossed with the rest of
            the grid. Its index is a setting, which the cost or the score can take by this name.
    """
    if not (isinstance(axis, str) and axis.isidentifier()):
        raise TypeError(f'axis is a name, such as "fold", not {axis!r:.60}.')
    return Each(value, axis)


@pytree
class Entries:
    """An array of the data, of which each lane sees one entry, or some `rows` of that."""

    array: Any
    axis: str = static()
    rows: Any = None

    def of_lane(self, settings: Mapping[str, Any]) -> Any:
        index = settings[index_name(self.axis)]
        place = index if self.rows is None else (index, self.rows)
        return jax.numpy.asarray(self.array).at[place].get(mode="promise_in_bounds")


def index_name(axis: str) -> str:
    """The setting that holds a lane's index. No parameter of a function can have this name."""
    return f"{axis} index"


def is_entries(node: Any) -> bool:
    return isinstance(node, Entries)


def of_lane(data: Any, settings: Mapping[str, Any]) -> Any:
    return jax.tree.map(
        lambda x: x.of_lane(settings) if is_entries(x) else x, data, is_leaf=is_entries
    )


def of_lanes(start: Any, indices: Mapping[str, np.ndarray]) -> Any:
    """The parameters, with a lane axis."""
    (lanes,) = {len(index) for index in indices.values()}

    def spread(x: Any) -> Any:
        if is_entries(x):
            return np.asarray(x.array)[indices[index_name(x.axis)]]
        return np.broadcast_to(x, (lanes, *x.shape))

    return jax.tree.map(spread, as_params(start), is_leaf=is_entries)


def lane_shapes(data: Any) -> Any:
    return jax.tree.map(
        lambda x: shapes(x.array, drop=1) if is_entries(x) else shapes(x), data, is_leaf=is_entries
    )


def entries_in(data: Any) -> list[Entries]:
    return [*filter(is_entries, jax.tree.leaves(data, is_leaf=is_entries))]


def example(data: Any) -> Any:
    """One lane's data, to stage and check functions on. Its integers are the largest."""

    def entry(array: np.ndarray) -> np.ndarray:
        sizes = abs(array).reshape(len(array), -1) if array.dtype.kind in "iu" else np.zeros((1, 1))
        return array[sizes.max(1, initial=0).argmax(), ...]

    return jax.tree.map(
        lambda x: entry(np.asarray(x.array)) if is_entries(x) else x, data, is_leaf=is_entries
    )


def has_marks(tree: Any) -> bool:
    return any(isinstance(leaf, Each) for leaf in jax.tree.leaves(tree, is_leaf=is_list_of_values))


def read_each(cost: Any, start: Any, data: tuple[Any, ...]) -> tuple[Any, Any, dict[str, int]]:
    """The start and the data with `Entries` for their marked arrays, and each axis's length."""
    lengths: dict[str, dict[str, int]] = {}

    def read(argument: Any, name: str, convert: Any) -> Any:
        def entries(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, Each):
                return leaf
            own = name + jax.tree_util.keystr(path)
            value = convert(_stacked(leaf.value, own), own)
            for inner, array in jax.tree.leaves_with_path(value):
                label = own + jax.tree_util.keystr(inner)
                if not np.ndim(array) or not len(array):
                    raise ValueError(f"each needs an entry for each lane, and {label} has none.")
                lengths.setdefault(leaf.axis, {})[label] = len(array)
            return jax.tree.map(lambda array: Entries(array, leaf.axis), value)

        return jax.tree.map_with_path(entries, argument) if has_marks(argument) else argument

    start = read(start, "start", lambda value, _: as_params(value))
    pairs = zip(data, data_names(cost, len(data)), strict=True)
    data = tuple(read(*pair, lambda *own: as_argument(*own, by_lane=True)) for pair in pairs)
    for axis, found in lengths.items():
        if len({*found.values()}) > 1:
            raise ValueError(
                f"The arguments on the axis {axis!r} move together, but "
                f"{', '.join(f'{name} has {n} entries' for name, n in found.items())}. Give them "
                'one length, or cross them with each(..., axis="another_name").'
            )
    return start, data, {axis: max(found.values()) for axis, found in lengths.items()}


def _stacked(value: Any, name: str) -> Any:
    if isinstance(value, range) or is_list_of_values(value) or (type(value) is list and not value):
        return as_array([*value], name)
    if not isinstance(value, list):
        return value
    try:
        return jax.tree.map(
            lambda *entries: np.stack([as_array(entry, name) for entry in entries]),
            *value,
            is_leaf=is_list_of_values,
        )
    except ValueError as error:
        raise ValueError(
            f"The entries of {name} differ in shape, and lanes share one compiled loop. Pad them "
            "to one length, with weights of zero for the padding."
        ) from error
