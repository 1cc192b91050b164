"""The fast paths. Each takes a plan, and gives one with the same answers sooner, or declines."""

from collections.abc import Callable

from jaxgd.fastpaths import quadratic
from jaxgd.fastpaths.analysis.linear_kernel import DeviceOf
from jaxgd.fastpaths.gpu import paths as gpu_paths
from jaxgd.fastpaths.simd import choice as simd
from jaxgd.loop.task import Plan

FastPath = Callable[[Plan, DeviceOf], Plan | None]

FAST_PATHS: list[FastPath] = [
    quadratic.choose,
    gpu_paths.whole_loop,
    gpu_paths.one_pass,
    gpu_paths.many_lanes,
    simd.choose,
]


def fastest(plan: Plan, device_of: DeviceOf) -> Plan:
    """They are tried in order, until one has given the task a kernel."""
    if plan.traced and plan.call.options.fast:
        from jaxgd.fastpaths.simd.embedded import embedded

        return embedded(plan) or plan
    for path in FAST_PATHS if plan.call.options.fast else ():
        if plan.task.kernel is None:
            plan = path(plan, device_of) or plan
    return plan
