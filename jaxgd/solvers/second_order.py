"""Chooses a trust-region method from what the cost's jaxpr proves, or takes the one named."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.analytic.proof import obstacle
from jaxgd.analytic.squares import is_sum_of_squares
from jaxgd.core.checks.inputs import parameter_inputs
from jaxgd.core.tracing.jaxprs import effort
from jaxgd.core.tracing.staging import Staged
from jaxgd.core.vectors import real_dtype, size
from jaxgd.problem.call import Call
from jaxgd.problem.objective import BoundCost, Settings
from jaxgd.solvers.trust_region import TrustRegion

_DENSE_UP_TO, _CLOSED_FORM_UP_TO = 256, 1024  # parameters
_USUAL_PRODUCTS = 30  # in a matrix-free step


class SecondOrder(NamedTuple):
    asked: str
    tol: float | None
    rate: None = None
    is_plain_descent: bool = False

    def name(self, params: Any, cost: BoundCost) -> str:
        solver = self.stage(params, cost)
        name = "newton" if solver.is_dense else "newton_cg"
        name = "gauss_newton" if solver.is_gauss_newton else name
        if cost.l1 is not None or isinstance(cost.project, Staged):
            return f"proximal_{name}"
        return "closed_form" if solver.is_exact and self.asked == "auto" else name

    def stage(self, params: Any, cost: BoundCost) -> TrustRegion:
        function, d, dtype = cost.function, size(params), real_dtype(params)
        quadratic = not obstacle(function.program, parameter_inputs(function, params))
        squares = not quadratic and is_sum_of_squares(function, params)
        if self.asked == "gauss_newton" and not (quadratic or squares):
            raise ValueError(
                "Gauss-Newton needs a sum of squares, and the cost is not proven to be one. Write "
                'it as jnp.sum(weights * residuals**2), or pass optimizer="newton".'
            )
        dense = d <= (_CLOSED_FORM_UP_TO if quadratic and not cost.constrained else _DENSE_UP_TO)
        dense &= self.asked != "newton_cg"
        products, algebra = (d + 2, 10 * d**3) if dense else (_USUAL_PRODUCTS, 0)
        return TrustRegion(
            np.asarray(self.tol or cost.default_tolerance(params), dtype),
            jax.ShapeDtypeStruct((d,), dtype),
            is_gauss_newton=squares and self.asked in ("auto", "gauss_newton"),
            is_dense=dense,
            is_exact=quadratic and dense and not cost.constrained,
            work=products * effort(function.program).operations + algebra,
        )

    def definition(self, params: Any, settings: Settings) -> Any:
        return self.asked


def choose(call: Call) -> SecondOrder | None:
    options, name = call.options, call.options.optimizer
    if not options.is_second_order:
        return None
    if options.learning_rate is not None or "learning_rate" in call.swept:
        raise ValueError(f"{name!r} finds its own step lengths: leave out learning_rate.")
    if name != "auto" and (options.batch_size is not None or call.takes("key")):
        raise ValueError(
            f"{name!r} compares the cost before and after each step, so it takes neither "
            "minibatches nor a cost with `key`. Use an optax optimizer."
        )
    if options.fixed_length and (call.drifts or call.asks("cost", "model_state")):
        raise ValueError(
            f"{name!r} compares the cost before and after each step, so it takes no stream, and "
            "no cost with `step` or `model_state`. Use an optax optimizer."
        )
    return SecondOrder(name, options.tol)
