"""The solvers. Each takes a call, and gives a `Method` for it or declines."""

from jaxgd.problem.call import Call
from jaxgd.solvers import optax_solver, second_order
from jaxgd.solvers.base import Method

SOLVERS = [
    optax_solver.choose,
    second_order.choose,
]


def choose(call: Call) -> Method:
    if method := next(filter(None, (solver(call) for solver in SOLVERS)), None):
        return method
    raise TypeError(
        "optimizer must be an optax transformation, such as optax.adam(1e-3), a function that "
        f"makes one, such as optax.adam, or a name, not {call.options.optimizer!r:.60}."
    )
