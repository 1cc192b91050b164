"""Runs the speed jobs that suit this machine, each beside its peers."""

import argparse
import importlib
import os
import pkgutil
import sys

import jax

from benchmarks import harness, jobs


def main():
    for module in pkgutil.iter_modules(jobs.__path__):
        importlib.import_module(f"{jobs.__name__}.{module.name}")
    platform = jax.default_backend()
    names = [name for name, (_, platforms) in harness.JOBS.items() if platform in platforms]
    names.sort(key=lambda name: name.zfill(2))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    chosen = parser.parse_args().jobs or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no job {', '.join(sorted(unknown))} on a {platform}")
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}")
    agreed = [harness.run(name, race) for name in chosen for race in harness.JOBS[name][0]()]
    sys.exit(not all(agreed))


main()
