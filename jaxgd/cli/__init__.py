"""The `jaxgd` command. Nothing heavy is imported until the arguments have been read."""

import argparse
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("jaxgd")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("demo", help="sweep learning rates on generated data")
    parser.parse_args(argv)

    from jaxgd.cli.demo import demo

    print(demo())
    return 0
