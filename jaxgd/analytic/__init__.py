"""What an optimizer should have done: exact answers to hold runs against."""

from jaxgd.analytic.curvature import sharpness
from jaxgd.analytic.quadratics import Quadratic, quadratic

__all__ = ["Quadratic", "quadratic", "sharpness"]
