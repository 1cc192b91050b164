"""Every threshold that depends on the hardware. None changes a result by more than rounding.

Work is counted in arithmetic operations, and memory in numbers unless a name says bytes.
"""

import contextlib
import contextvars
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are for a CPU, and lie where timings cross over."""

    # Chunks: how long the host leaves the loop alone.
    chunk_seconds: float = 0.25
    chunk_steps: tuple[int, int] = (1, 2**30)  # the fewest and the most
    first_chunk_steps: int = 256
    first_chunk_operations: float = 1e9  # for each thread
    step_operations: float = 200  # what the bookkeeping of a lane's step is worth
    quiet_seconds: float = 2.0  # before a progress bar appears

    # Verdicts and bookkeeping run in NumPy, and are never compiled, if steps outweigh that.
    host_operations: float = 2e8  # the fewest, in a lane's step
    host_parameters: float = 2**16  # the most, in all lanes
    host_stops: int = 64  # the most, for the history alone
    host_certificate_lanes: int = 4  # the most, beside a SIMD kernel
    host_certificate_parameters: float = 64  # more take many products, which share work if compiled

    # The compiled loop.
    block_operations: float = 0  # steps of all lanes that take fewer go in blocks
    certify_in_loop: bool = False
    parallel_certificate_values: float = 0  # certificates that need fewer are vmapped

    # Pools and their batches.
    pool_bytes: int | None = None  # by default a quarter of the device's memory, or 1 GiB
    copied_bytes: int = 2**14  # a call copies such an array sooner than `device_put` does
    shrink_operations: float = 2e5  # that a smaller batch must save in a step, to be compiled
    shrink_steps: int = 5000  # in a shorter run, each step must save that much more
    unbatched_lanes: int = 8  # a batch this small is slower than its lanes one after another

    # Data that are not on the device all at once.
    whole_values: int = 2**25  # a cost on all the rows that makes more is computed in pieces,
    piece_values: int = 2**21  # which each make this many
    mapped_bytes: int = 2**22  # a smaller memory map is loaded whole
    block_bytes: int = 2**22  # of a memory map, read at a time
    window_seconds: float = 0.05  # after which a stream's batches go to the device, however few

    # Threads.
    cores: int | None = None  # by default, those that the process may use
    thread_operations: float = 2e8  # in a batch's whole run, which then outweigh the host's share
    cache_values: float = 2**18
    batch_values: int = 2**21  # a vmapped batch that makes more leaves the cache
    fewest_split_lanes: int = 128  # a smaller batch gains less by the cache than it loses
    vector_lanes: int = 8
    unbatched_operations: float = 1.5e5  # in a lane's step, from which its products fill a core,
    unbatched_reuse: float = 60  # with so many for each number that the lanes share

    # SIMD kernels.
    simd_target: str | None = None  # by default, the widest that the CPU has
    simd_slots: str | None = None  # "lanes", "rows" or "entries": by default, the sizes decide
    simd_bytes: float = 2**26  # the most that a thread works in
    simd_call_bytes: int = 2**21  # of the lanes' state, which a thread copies at a time
    simd_pool_bytes: int = 2**26  # the most in a pool,
    simd_pool_lanes: int = 1024  # unless it would have fewer lanes than this
    simd_equations: int = 30_000  # the most in a cost, loops unrolled, because NumPy checks each
    simd_operations: float = 4e6  # a lone lane's step is left to XLA if it has more,
    simd_row_operations: float = 768  # and more than these for each row
    simd_lone_parameters: float = 2**17  # or if it updates so many, which XLA does on every core
    simd_rows: int = 16  # for each slot, from which rows fill the slots as well as lanes do
    simd_entries: float = 2**20  # of the data, beyond which lanes gain by sharing each read
    simd_parameters: float = 2**19  # in a block of lanes, beyond which they leave the cache
    simd_thread_operations: float = 4e6  # in a call, from which other threads help
    simd_matrix_size: int = 40  # the largest whose eigenvalues a kernel finds
    embedded_parameters: int = 16  # the most in a solve inside `jit`: LAPACK is then the faster
    gather_operations: float = 40  # what an entry costs if each slot reads its own
    tile_rows: tuple[int, int] = (32, 128)  # the fewest and the most
    tile_values: int = 2**12  # in a tile's largest intermediate
    recomputed_values: int = 2**16  # in a lane, from which tiles are worth a second pass
    hoisted_values: int = 2**20  # the most in an array that is computed once, and not at each step

    # Other fast paths. The GPU's figures are an H100's.
    reduction_operations: float = 5e6  # what the host's share of one quadratic reduction is worth
    kernel_rows: int = 512  # the fewest
    hopper: bool | None = None  # whether the GPU kernels can run: by default, the device says
    whole_loop_operations: float = 1e6
    whole_loop_lanes: int = 2048
    one_pass_entries: float = 2**23
    many_lanes_predictions: float = 2**21
    many_lanes_fewest: int = 16  # it takes as long for one lane as for 64

    # Linear algebra, and tables in files.
    dense_derivative_parameters: int = 512  # up to this, a minimum's derivative is a dense solve
    jacobian_entries: int = 2**22  # up to this, the residuals' Jacobian is kept as a matrix
    host_block_entries: int = 2**20  # small enough to stay in the cache between two products
    device_block_entries: int = 2**20
    rough_gram_operations: float = math.inf  # from which a float64 Gram matrix is most of the time
    densified_entries: int = 2**24  # of a wide sparse matrix
    refit_operations: int = 2**28  # for the rows whose leave-one-out error needs a fit of its own
    block_cells: int = 2**20
    held_cells: int = 2**24
    logistic_cells: int = 2**27


ACCELERATOR: dict[str, Any] = {
    "first_chunk_steps": 4096,
    "first_chunk_operations": 1e12,
    "host_parameters": 0,
    "block_operations": 1e10,  # about a millisecond
    "certify_in_loop": True,
    "parallel_certificate_values": 2**28,
    "copied_bytes": 0,
    "whole_values": 2**28,
    "piece_values": 2**25,
    "simd_bytes": 0,
    "shrink_operations": 2e8,
    "unbatched_lanes": 0,
    "unbatched_operations": math.inf,
    "thread_operations": math.inf,
    "device_block_entries": 2**26,
    "rough_gram_operations": 2**33,
}
"""Where a GPU differs. `tuned(**ACCELERATOR)` runs its code paths on any machine."""

_FOR_CPU, _FOR_ACCELERATOR = Tuning(), Tuning(**ACCELERATOR)
_replaced: contextvars.ContextVar[Tuning | None] = contextvars.ContextVar("tuning", default=None)


def tuning() -> Tuning:
    return _replaced.get() or (_FOR_CPU if jax.default_backend() == "cpu" else _FOR_ACCELERATOR)


def cores() -> int:
    """Those that this process may use, where the system tells."""
    allowed = getattr(os, "sched_getaffinity", None)
    return tuning().cores or (len(allowed(0)) if allowed else os.cpu_count() or 1)


@contextlib.contextmanager
def tuned(**changes: Any) -> Iterator[None]:
    token = _replaced.set(dataclasses.replace(tuning(), **changes))
    try:
        yield
    finally:
        _replaced.reset(token)
