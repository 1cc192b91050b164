"""Migrates checkpoints of format 2."""

from jaxgd.checkpoint.records import Record
from jaxgd.problem.call import Conventions


def upgraded(record: Record) -> Record:
    parts = [part | {"solver": "optax"} for part in record["result"]["parts"]]
    result = record["result"] | {"parts": parts, "each_axes": ()}
    conventions = Conventions(chooses_solver=False, traces_integers=False)
    return record | {"result": result, "conventions": conventions._asdict()}
