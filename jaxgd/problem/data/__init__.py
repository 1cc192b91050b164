"""The kinds of data. Each takes a call and its settings, and serves it or declines."""

from jaxgd.problem.call import Call
from jaxgd.problem.data import files, minibatches, streams
from jaxgd.problem.data.base import Data, Inputs
from jaxgd.problem.objective import Settings

KINDS = [
    streams.choose,
    files.choose,
    minibatches.choose,
]


def choose(call: Call, settings: Settings) -> tuple[Data, Inputs]:
    chosen = filter(None, (kind(call, settings) for kind in KINDS))
    return next(chosen, (Data(call.all_data or call.data), Inputs(settings)))
