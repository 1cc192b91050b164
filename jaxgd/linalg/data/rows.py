"""The data, and the one way to read them: add up something over blocks of rows.

That bounds memory, and leaves memory maps, sparse matrices and shards where they are.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.core.backend import Array, is_traced, namespace
from jaxgd.core.pytrees import pytree, static
from jaxgd.core.tuning import tuning

Term = Callable[[Array, Array, Array | None], Any]  # of a block's X, y and weights (a column)

# On a GPU, trying out kernels for each product takes five seconds, and cuBLAS is as fast.
_NO_TUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@pytree
class Rows:
    X: Array  # (n, d), in the user's own dtype
    y: Array  # (n, k)
    weights: Array | None = None  # (n,)
    origin: Array | None = None  # (d + k,), subtracted from each row of X and y as it is read
    chosen: np.ndarray | None = None  # the rows of a subset in host memory
    intercept: bool = static(default=False)
    precise: bool = static(default=True)  # whether the answer stays in float64
    axes: tuple[str, ...] = static(default=())  # of the mesh, that split the rows

    @property
    def xp(self) -> Any:
        return namespace(self.X)

    @property
    def n(self) -> int:
        """Inside a `dispatched` function, the rows of this shard alone."""
        return self.X.shape[0] if self.chosen is None else len(self.chosen)

    @property
    def d(self) -> int:
        return self.X.shape[1]

    @property
    def count(self) -> int:
        """The number of rows with any weight."""
        if self.weights is None:
            return self.n
        return int((self.chosen_weights > 0).sum())

    @property
    def chosen_weights(self) -> Array:
        if self.weights is None or self.chosen is None:
            return self.weights
        return self.weights[self.chosen]

    @property
    def wide(self) -> bool:
        """Whether to work with products of rows. Shards cannot: they would have to be gathered."""
        return self.n - self.intercept < self.d and not self.axes

    def subset(self, where: slice | np.ndarray) -> "Rows":
        """Some of the rows, without a copy of many."""
        count = len(range(self.n)[where] if isinstance(where, slice) else where)
        is_view = isinstance(where, slice) and isinstance(self.X, np.ndarray)
        if is_view or (count < self.d and not self.axes):
            X, y, weights = jax.tree.map(lambda a: a[where], (self.X, self.y, self.weights))
            return replace(self, X=X, y=y, weights=weights)
        if self.xp is np:
            return replace(self, chosen=np.arange(self.n)[where])
        mask = np.zeros(self.n, bool)
        mask[where] = True
        mask = beside(self.X, mask, self.axes)
        return replace(self, weights=mask if self.weights is None else self.weights * mask)

    def read(self, where: Any = slice(None), dtype: Any = np.float64, sparse: bool = False) -> Any:
        """X, y and weights at `where`, less the origin. `sparse` allows X to stay sparse."""
        where = where if self.chosen is None else self.chosen[where]
        xp, X, y = self.xp, self.X[where], self.y[where]
        moves = self.origin is not None and (xp is jnp or self.origin[: self.d].any())
        if hasattr(X, "toarray") and (moves or not sparse or 20 * X.nnz > X.shape[0] * self.d):
            X = X.toarray()
        X, y = X.astype(dtype, copy=False), y.astype(dtype, copy=False)
        if self.origin is not None:
            origin = self.origin.astype(dtype, copy=False)
            X, y = X - origin[: self.d] if moves else X, y - origin[self.d :]
        return X, y, None if self.weights is None else self.weights[where, None].astype(dtype)

    def sum(self, term: Term, width: int = 0, **how: Any) -> Any:
        """The total of `term` over all blocks. `width` is the longest row that it makes."""
        if self.xp is np:
            return functools.reduce(_add, (term(*block) for block in self._blocks(width, **how)))
        count = -(-self.n // self._block_size(width))
        size = -(-self.n // count)

        def part(i: Array) -> Any:
            start = jnp.minimum(i * size, self.n - size)
            X, y, weights = self.read(jax.ds(start, size), **how)
            if count * size > self.n:  # the last block overlaps the one before it
                fresh = (start + jnp.arange(size)[:, None] >= i * size).astype(X.dtype)
                weights = fresh if weights is None else weights * fresh
            return term(X, y, weights)

        def add_part(i: Array, total: Any) -> Any:
            if self.weights is None:
                return _add(total, part(i))
            counts = self.weights[jax.ds(jnp.minimum(i * size, self.n - size), size)].any()
            return jax.lax.cond(counts, lambda: _add(total, part(i)), lambda: total)

        if count == 1:
            total = term(*self.read(**how))
        else:
            zero = jax.tree.map(lambda a: jnp.zeros(a.shape), jax.eval_shape(part, 0))
            total = jax.lax.fori_loop(0, count, add_part, zero)
        return jax.lax.psum(total, self.axes)

    def each(self, term: Term) -> Array:
        """`term`, which gives one number for each row of a block, for all rows."""
        if self.xp is np:
            return np.concatenate([term(*block) for block in self._blocks(0)])
        indices, size = jnp.arange(self.n), self._block_size(0)
        values = jax.lax.map(lambda i: term(*self.read(i[None]))[0], indices, batch_size=size)
        return jax.lax.all_gather(values, self.axes, tiled=True)

    def _blocks(self, width: int, **how: Any) -> Iterator[Any]:
        size = self._block_size(width)
        return (self.read(slice(start, start + size), **how) for start in range(0, self.n, size))

    def _block_size(self, width: int) -> int:
        usual = tuning().host_block_entries if self.xp is np else tuning().device_block_entries
        # With many columns, a block has to be long to be worth its d×d total.
        entries = max(usual, min(4 * self.d**2, 2**26))
        return max(1, entries // max(self.d, self.y.shape[1], width))


def by_rows(axes: tuple[str, ...]) -> jax.P:
    return jax.P(axes) if axes else jax.P()


def beside(X: Array, arrays: Any, axes: tuple[str, ...]) -> Any:
    """A pytree of arrays on the devices of X, with their rows split over `axes`."""
    # JAX remembers a NumPy array's conversion by identity: give it an object of its own.
    arrays = jax.tree.map(lambda a: a.view() if isinstance(a, np.ndarray) else a, arrays)
    if isinstance(X.sharding, jax.NamedSharding):
        return jax.device_put(arrays, jax.NamedSharding(X.sharding.mesh, by_rows(axes)))
    return jax.device_put(arrays, X.sharding if X.committed else None)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(operator.add, a, b)


def dispatched[Function: Callable[..., Any]](function: Function) -> Function:
    """Runs `function` directly on NumPy arrays, and compiled on JAX arrays.

    On a mesh, each device sees its own rows and a copy of all else. Keyword-only parameters are
    static. The first array of the first argument decides.
    """
    parameters = inspect.signature(function).parameters.values()

    def compiled(*args: Any, **static: Any) -> Any:
        run = functools.partial(function, **static)
        mesh = jax.typeof(jax.tree.leaves(args)[0]).sharding.mesh
        if mesh.empty or mesh.manual_axes:
            return run(*args)
        specs = tuple(map(_placement, args))
        sharded = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
        return sharded(*args)

    names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    nested = jax.jit(compiled, static_argnames=names)
    alone = jax.jit(compiled, static_argnames=names, compiler_options=_NO_TUNING)

    @functools.wraps(function)
    def dispatch(first: Any, *args: Any, **static: Any) -> Any:
        array = first.X if isinstance(first, Rows) else jax.tree.leaves(first)[0]
        if not isinstance(array, jax.Array):
            return function(first, *args, **static)
        return (nested if is_traced((first, args)) else alone)(first, *args, **static)

    return dispatch  # pyright: ignore[reportReturnType]


def _placement(argument: Any) -> Any:
    if not isinstance(argument, Rows):
        return jax.P()
    specs = jax.tree.map(lambda _: by_rows(argument.axes), argument)
    return replace(specs, origin=None if argument.origin is None else jax.P())
