"""Optional dependencies, imported only when they are used."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say in one line which of jaxgd's extras provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {module}: run pip install ".[{extra}]" in your copy of jaxgd.'
        ) from error
