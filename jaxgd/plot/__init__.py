"""Plots of results. Each draws on `ax`, or on a new figure, and returns the axes.

They need matplotlib, which is imported only when one is drawn.
"""

from jaxgd.plot.by_rate import rates
from jaxgd.plot.contours import paths
from jaxgd.plot.curves import comparison, cost
from jaxgd.plot.maps import grid
from jaxgd.plot.ridge import ridge_cv, ridge_path

__all__ = ["comparison", "cost", "grid", "paths", "rates", "ridge_cv", "ridge_path"]
