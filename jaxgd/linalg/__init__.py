"""Ridge regression in closed form."""

from jaxgd.linalg.fits import ridge, ridge_cv, ridge_path
from jaxgd.linalg.kernels import KernelRidge, kernel_ridge, kernel_ridge_cv
from jaxgd.linalg.results import RidgeCV, RidgePath
from jaxgd.linalg.summaries import Summary, summarize

__all__ = [
    "KernelRidge",
    "RidgeCV",
    "RidgePath",
    "Summary",
    "kernel_ridge",
    "kernel_ridge_cv",
    "ridge",
    "ridge_cv",
    "ridge_path",
    "summarize",
]
