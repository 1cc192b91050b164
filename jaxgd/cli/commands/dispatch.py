"""Runs a command: reads the file, fits, and hands out the report."""

import dataclasses
import sys
from argparse import Namespace

import jax

from jaxgd.cli.commands.check import check
from jaxgd.cli.commands.demo import demo
from jaxgd.cli.commands.descent import fit, sweep
from jaxgd.cli.commands.predict import predict
from jaxgd.cli.commands.ridge import ridge
from jaxgd.cli.design import table_of
from jaxgd.cli.reading.sources import Request
from jaxgd.cli.reading.table import read
from jaxgd.cli.writing import output

_COMMANDS = {"ridge": ridge, "fit": fit, "sweep": sweep}
_LARGE_FILE = 50e6


def run(arguments: Namespace) -> None:
    if arguments.command == "demo":
        print(demo())
        return
    if arguments.command == "check":
        check()
        return
    fits, given = arguments.command != "predict", vars(arguments)
    output.check_destinations(arguments.file, arguments.output, given.get("plot"), fits)
    how = {
        field.name: given[field.name]
        for field in dataclasses.fields(Request)
        if field.name in given
    }
    if not fits:
        predict(arguments, **how)
        return
    request = Request(**how)
    if (
        sys.stderr.isatty()
        and request.file.is_file()
        and (size := request.file.stat().st_size) > _LARGE_FILE
    ):
        print(f"Reading {size / 1e6:,.0f} MB...", file=sys.stderr)
    logistic = getattr(arguments, "loss", None) == "logistic"
    with read(request, two_classes=logistic) as columns, jax.enable_x64(True):
        table = table_of(columns, bool(request.features))
        report = _COMMANDS[arguments.command](table, arguments)
        for notice in table.notices:
            print(notice, file=sys.stderr)
        print(output.as_json(table, report) if arguments.json else report.text, flush=True)
        if arguments.output:
            output.save(table, report, arguments.output)
        if arguments.plot:
            output.plot(table, report, arguments.plot)
