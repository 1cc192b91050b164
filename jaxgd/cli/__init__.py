"""The `jaxgd` command. Nothing heavy is imported until the arguments have been read."""

import io
import sys
from collections.abc import Sequence

from jaxgd.cli.arguments import parser

_EXPECTED = (ValueError, OSError, EOFError, RuntimeError, MemoryError, ModuleNotFoundError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that a terminal cannot show
    try:
        from jaxgd.cli.commands import run

        run(arguments)
    except KeyboardInterrupt:
        print("jaxgd: interrupted", file=sys.stderr)
        return 130
    except _EXPECTED as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{named}: {getattr(error, 'strerror', '')}" if named else str(error)
        print(f"jaxgd: {message or type(error).__name__}", file=sys.stderr)
        return 1
    return 0
