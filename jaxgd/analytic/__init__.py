"""What an optimizer should have done: exact answers to hold runs against."""

from jaxgd.analytic import problems
from jaxgd.analytic.curvature import sharpness
from jaxgd.analytic.known import Problem, problem
from jaxgd.analytic.quadratics import quadratic
from jaxgd.analytic.theory import Quadratic
from jaxgd.analytic.uncertainty import standard_errors

__all__ = [
    "Problem",
    "Quadratic",
    "problem",
    "problems",
    "quadratic",
    "sharpness",
    "standard_errors",
]
