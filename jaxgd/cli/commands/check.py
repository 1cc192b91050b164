"""`jaxgd check`: every fast path that suits this machine, beside the plain loop."""

import functools
import importlib.metadata
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd.core.tuning import cores
from jaxgd.fastpaths.gpu.paths import is_hopper
from jaxgd.fastpaths.simd.codegen.targets import on_this_machine

_TOLERANCE = 1e-3
_ROW = "{:<38} {:<21} {:>10} {:>9}  {}"


class Case(NamedTuple):
    title: str
    path: str  # that it should take
    run: Callable[[bool], tuple[Any, str]]  # from `fast` to an answer and its path


def check() -> None:
    """Prints each row as it is done. Raises if one is wrong, or a kernel has declined."""
    device = jax.devices()[0]
    versions = (f"{n} {importlib.metadata.version(n)}" for n in ("jax", "optax", "numpy"))
    print(f"jaxgd {jaxgd.__version__}, Python {platform.python_version()}, {', '.join(versions)}")
    print(f"{platform.platform()}, {cores()} cores")
    print(f"Device: {device.device_kind}, of {jax.device_count()} on {device.platform}\n")
    print(_ROW.format("problem", "path", "difference", "speed-up", "").rstrip())
    with jax.default_device(device), jax.enable_x64(False):
        failed = [case.title for case in _cases(device) if not _passes(case)]
    if failed:
        raise ValueError(f"The check failed for {'; '.join(failed)}. Please report this output.")
    print("\nEvery path agrees. A speed-up is that of a warm call, over fast=False or over NumPy.")


def _passes(case: Case) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        (ours, path), quick = _timed(functools.partial(case.run, True))
        (plain, _), slow = _timed(functools.partial(case.run, False))
    difference = float(np.linalg.norm(ours - plain) / np.linalg.norm(plain))
    verdict = "WRONG" if not difference <= _TOLERANCE else "ok"
    verdict = f"NOT {case.path}" if verdict == "ok" and path != case.path else verdict
    print(_ROW.format(case.title, path, f"{difference:.0e}", f"{slow / quick:.1f}x", verdict))
    for warning in caught:
        print(f"  {warning.message}")
    print(end="", flush=True)
    return verdict == "ok"


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    times, answer = [], call()  # which compiles
    for _ in range(3):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return answer, min(times)


def _table(n: int, d: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), np.float32)
    return jnp.asarray(X), jnp.asarray(X[:, 0] > rng.logistic(size=n), np.float32)


def _descent(cost: Any, n: int, d: int, lanes: int, steps: int) -> Callable[[bool], Any]:
    data, rates = _table(n, d), np.geomspace(0.01, 0.5, lanes)

    def run(fast: bool) -> tuple[Any, str]:
        start, options = jaxgd.Linear.zeros(d, True), {"steps": steps, "progress": False}
        runs = jaxgd.sweep(cost, start, *data, learning_rate=rates, fast=fast, **options)
        return runs.params.coef, runs.path

    return run


def _decay(p: Any, t: Any, y: Any) -> Any:
    return jnp.sum((p[0] * jnp.exp(-t / p[1]) - y) ** 2)


def _curves(inside_jit: bool) -> Callable[[bool], Any]:
    t = np.linspace(0, 4, 40, dtype=np.float32)
    curves = np.exp(-t / np.linspace(0.5, 2, 500, dtype=np.float32)[:, None]) + np.cos(9 * t) / 50

    @functools.partial(jax.jit, static_argnums=1)
    def one(y: Any, fast: bool) -> Any:
        return jaxgd.minimize(_decay, np.ones(2), t, y, fast=fast, history=False)

    def run(fast: bool) -> tuple[Any, str]:
        if inside_jit:
            found = one(curves[0], fast)
        else:
            found = jaxgd.sweep(_decay, np.ones(2), t, jaxgd.each(curves), fast=fast)
        return np.asarray(found.params), found.path

    return run


def _against_numpy(closed_form: bool) -> Callable[[bool], Any]:
    """The plain loop and ridge on this device, beside float64 on the host."""
    data = _table(20_000, 64)
    X, y = (np.asarray(array, float) for array in data)

    def run(on_device: bool) -> tuple[Any, str]:
        if closed_form and on_device:
            return np.asarray(jaxgd.linalg.ridge(*data, 1.0).coef), "ridge"
        if closed_form:
            return np.linalg.solve(X.T @ X + np.eye(64), X.T @ y), "NumPy"
        if on_device:
            cost, options = jaxgd.costs.logistic, {"learning_rate": 0.5, "steps": 50, "fast": False}
            fit = jaxgd.minimize(cost, jaxgd.Linear.zeros(64), *data, **options)
            return np.asarray(fit.params.coef), fit.path
        w = np.zeros(64)
        for _ in range(50):
            w -= 0.5 * X.T @ (1 / (1 + np.exp(-X @ w)) - y) / len(y)
        return w, "NumPy"

    return run


def _cases(device: Any) -> Iterator[Case]:
    squares, logistic = jaxgd.costs.least_squares, jaxgd.costs.logistic
    yield Case("logistic 20,000×64, beside NumPy", "loop", _against_numpy(False))
    yield Case("ridge 20,000×64, beside NumPy", "ridge", _against_numpy(True))
    simd, hopper = device.platform == "cpu" and bool(on_this_machine(None)), is_hopper(device)
    reduced = "quadratic" + "+simd" * simd + "+whole_loop" * hopper
    yield Case("least squares 20,000×9, 128 rates", reduced, _descent(squares, 20_000, 9, 128, 200))
    if simd:
        yield Case("logistic 2,000×9, 128 rates", "simd", _descent(logistic, 2000, 9, 128, 500))
        yield Case("logistic 500×16, one run", "simd", _descent(logistic, 500, 16, 1, 10_000))
        yield Case("500 curve fits", "simd", _curves(inside_jit=False))
        if jax.device_count() == 1:
            yield Case("one curve fit, inside jit", "simd", _curves(inside_jit=True))
    if hopper:
        small, tall = _descent(logistic, 500, 16, 1, 10_000), _descent(logistic, 2**20, 64, 1, 200)
        yield Case("logistic 500×16, one run", "whole_loop", small)
        yield Case("logistic 1,048,576×64, one run", "one_pass", tall)
        wide = _descent(logistic, 2**17, 64, 512, 100)
        yield Case("logistic 131,072×64, 512 rates", "many_lanes", wide)
