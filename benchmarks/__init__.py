"""Benchmarks of jaxgd beside its peers. Run `python -m benchmarks --help`."""
