"""Tunes several optimizers on a problem with a known answer, and ranks them."""

from jaxgd.comparison.contest import compare
from jaxgd.comparison.results import Comparison, Standing

__all__ = ["Comparison", "Standing", "compare"]
