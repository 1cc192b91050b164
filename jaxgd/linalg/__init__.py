"""Ridge regression in closed form."""

from jaxgd.linalg.fits import ridge, ridge_cv, ridge_path
from jaxgd.linalg.results import RidgeCV, RidgePath
from jaxgd.linalg.summaries import Summary, summarize

__all__ = ["RidgeCV", "RidgePath", "Summary", "ridge", "ridge_cv", "ridge_path", "summarize"]
