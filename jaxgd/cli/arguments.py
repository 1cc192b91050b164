"""The commands and their flags."""

import argparse
import codecs
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

OPTIMIZERS = ("sgd", "momentum", "nesterov", "adam", "adagrad", "rmsprop", "lbfgs")
_MOST_RATES = 10_000
_FILE = "a table as text or Parquet, or - for standard input"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxgd: {message}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    about = "Gradient descent and ridge regression on a table. Every model has an intercept."
    top = _Parser("jaxgd", description=about)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, details: str) -> Any:
        return commands.add_parser(name, help=summary, description=f"{name}: {summary}. {details}")

    command("demo", "sweep learning rates on generated data", "It needs no file and no extra.")
    command("check", "try every fast path beside the plain loop", "Add its output to a bug report.")
    units = "Coefficients are in the file's own units."
    ridge = command("ridge", "ridge regression in closed form", units)
    units = f"It standardises the features inside. {units}"
    fit = command("fit", "gradient descent, beside the closed form", units)
    sweep = command("sweep", "many learning rates, with verdicts and the predicted limit", units)

    for one in ridge, fit, sweep:
        _add_columns(one)
    model = ridge.add_argument_group("model").add_argument
    model("--lam", type=_penalty, help="the penalty (default: chosen by leave-one-out)")
    meaning = "penalise the standardised features, not the columns as given"
    model("--standardize", "--standardise", action="store_true", help=meaning)
    meaning = "default: from the curvature for sgd, momentum and nesterov, and else 0.01"
    _add_descent(fit)("--learning-rate", "--rate", type=_positive, metavar="RATE", help=meaning)
    meaning = "A,B,C or LOW:HIGH:COUNT (default: 1e-4:10:128; for logistic, 0.01:100:33)"
    _add_descent(sweep)("--rates", type=_rates, help=meaning)
    for one in ridge, fit, sweep:
        _add_output(one)
        _add_format(one)
    predict = command("predict", "a saved model's predictions", "Columns are matched by name.")
    predict.add_argument("model", type=Path, metavar="MODEL.json", help="as --output saved it")
    predict.add_argument("file", type=Path, metavar="FILE", help=_FILE)
    predict.add_argument("--output", type=Path, metavar="FILE", help="save them: .csv or .tsv")
    _add_format(predict)
    return top


def _add_columns(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE", help=_FILE)
    add(
        "--target",
        required=True,
        metavar="COLUMN",
        help="its name, or its position if there is no header",
    )
    names: Any = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("--features", **names, help="the columns to predict it from (default: all with numbers)")
    add("--ignore", **names, help="columns to leave out, such as an ID")
    add("--categorical", **names, help="columns of text or codes, to use as categories")


def _add_descent(command: argparse.ArgumentParser) -> Callable[..., Any]:
    group = command.add_argument_group("descent")
    add = group.add_argument
    add("--loss", choices=("squared", "logistic"), default="squared", help="default: squared")
    meaning = "the penalty on standardised features (default: 0)"
    add("--lam", type=_penalty, default=0.0, help=meaning)
    add("--optimizer", choices=OPTIMIZERS, default="sgd", help="default: sgd, plain descent")
    length = group.add_mutually_exclusive_group().add_argument
    length("--max-steps", type=_count, metavar="N", help="give up after this many steps")
    length("--steps", type=_count, metavar="N", help="take exactly this many, converged or not")
    return add


def _add_output(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print one object, with coef and intercept")
    add("--output", type=Path, metavar="FILE", help="also save the result: .csv, .tsv or .json")
    add("--plot", type=Path, metavar="FILE", help="save a plot: .png, .svg or .pdf")


def _add_format(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("for a file that is ambiguous").add_argument
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    add("--delimiter", type=_delimiter, help="one character, or tab (default: , ; tab | or spaces)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the file has one")
    add("--encoding", type=_encoding, default="utf-8", help="as cp1252 or utf-16 (default: utf-8)")
    add("--missing", action="append", default=[], metavar="TEXT", help="count this cell as empty")


def _number(wanted: str, read: Callable[[str], Any], valid: Callable[[Any], bool]) -> Any:
    def convert(text: str) -> Any:
        try:
            if valid(value := read(text)):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return convert


_penalty = _number("a number, zero or more", float, lambda x: 0 <= x < math.inf)
_positive = _number("a positive number", float, lambda x: 0 < x < math.inf)
_count = _number("a whole number from 1 to 10^9", int, lambda n: 0 < n <= 10**9)


def _rates(text: str) -> list[float]:
    if text.count(":") != 2:
        return sorted(set(map(_positive, text.split(","))))
    low, high, count = text.split(":")
    low, high = sorted(map(_positive, (low, high)))
    count = _number(f"2 to {_MOST_RATES:,} rates", int, lambda n: 2 <= n <= _MOST_RATES)(count)
    shares = (i / (count - 1) for i in range(count))
    return sorted({low ** (1 - share) * high**share for share in shares})


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"needs one character, or tab, not {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        name = codecs.lookup(text).name
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no text encoding {text!r}") from None
    return "utf-8-sig" if name == "utf-8" else name
