"""Migrates checkpoints of format 3."""

from jaxgd.checkpoint.records import Record


def upgraded(record: Record) -> Record:
    parts = record["result"]["parts"]
    parts = [part | {"outcome": part["outcome"] | {"model_state": None}} for part in parts]
    return record | {
        "result": record["result"] | {"parts": parts},
        "conventions": record["conventions"] | {"maps_files": False},
        "has_callback": False,
    }
