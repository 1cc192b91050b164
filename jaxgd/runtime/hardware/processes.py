"""What the processes of a run tell each other. Each must make these calls in the same order."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd.core.backend import to_host

_BYTES_AT_ONCE = 2**27  # an exchange passes through every device, so it is cut up


@dataclass(frozen=True)
class Processes:
    """All of JAX's processes, or this one alone."""

    together: bool = False

    @property
    def leads(self) -> bool:
        return not self.together or jax.process_index() == 0

    def most(self, *values: float) -> list[float]:
        """The highest of each value, over the processes."""
        return _exchange(np.array(values, float)).max(0).tolist() if self.together else [*values]

    def agree(self, digest: str) -> bool:
        """Whether every process has this digest. All must be of one length."""
        own = np.frombuffer(digest.encode(), np.uint8)
        return not self.together or bool((_exchange(own) == own).all())

    @contextlib.contextmanager
    def jointly(self) -> Iterator[None]:
        """Waits for all. An error in one process raises in the others, which would wait forever."""
        try:
            yield
        except Exception:
            self.most(jax.process_index())
            raise
        if (failed := self.most(-1)[0]) >= 0:
            raise RuntimeError(f"Process {failed:.0f} failed, and its own error gives the cause.")


def fetch(tree: Any) -> Any:
    """The tree in NumPy arrays. Those split over processes must be split on their first axis."""
    leaves, structure = jax.tree.flatten(tree)
    split = jax.process_count() > 1 and [i for i, leaf in enumerate(leaves) if _is_split(leaf)]
    if split:
        own = [_own_rows(leaves[i]) for i in split]
        packed = _exchange(np.concatenate([rows.ravel().view(np.uint8) for rows in own]))
        parts = np.split(packed, np.cumsum([rows.nbytes for rows in own])[:-1], axis=1)
        for i, part in zip(split, parts, strict=True):
            leaves[i] = part.ravel().view(leaves[i].dtype).reshape(leaves[i].shape)
    if jax.default_backend() != "cpu":  # where there is no copy
        prefetch(leaves)
    return to_host(structure.unflatten(leaves))


def prefetch(tree: Any) -> None:
    """Starts the copies that a later `fetch` needs, and does not wait for them."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
            leaf.copy_to_host_async()


def _is_split(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )


def _own_rows(array: jax.Array) -> np.ndarray:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])


def _exchange(own: np.ndarray) -> np.ndarray:
    """Every process's vector, as the rows of a matrix. Bytes travel, so float64 is not rounded."""
    from jax.experimental.multihost_utils import process_allgather

    # A few lengths serve all messages, because each is a compile.
    length = 2 ** max(8, math.ceil(math.log2(max(1, own.nbytes))))
    length = min(length, _BYTES_AT_ONCE // jax.process_count())
    padded = np.pad(own.view(np.uint8), (0, -own.nbytes % length if own.nbytes else length))
    rows = np.hstack([process_allgather(part) for part in padded.reshape(-1, length)])
    return np.ascontiguousarray(rows[:, : own.nbytes]).view(own.dtype)
