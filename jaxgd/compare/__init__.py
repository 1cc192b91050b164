"""Tunes several optimizers on a problem with a known answer, and ranks them."""

from jaxgd.compare.contest import compare
from jaxgd.compare.results import Comparison, Standing

__all__ = ["Comparison", "Standing", "compare"]
