"""The `jaxgd` command. Nothing heavy is imported until the arguments have been read."""

import io
import sys
from collections.abc import Sequence

from jaxgd.cli.arguments import parser

_WORDED = (ValueError, OSError, EOFError, ModuleNotFoundError)  # their messages stand alone


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that a terminal cannot show
    try:
        from jaxgd.cli.commands.dispatch import run

        run(arguments)
    except (Exception, KeyboardInterrupt) as error:
        # DuckDB wraps Ctrl-C in an error of its own.
        stopped = isinstance(error, KeyboardInterrupt) or str(error) == "Query interrupted"
        print(f"jaxgd: {'interrupted' if stopped else _message(error)}", file=sys.stderr)
        return 130 if stopped else 1
    return 0


def _message(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, _WORDED) else f"{type(error).__name__}: {error}"
