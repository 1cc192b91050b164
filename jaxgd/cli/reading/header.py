"""Finds the header of a delimited file, and the columns that the user means."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

HEAD_LINES = 200
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[\W_]*\d[\d\W]*(e[-+]?\d+)?\W*", re.IGNORECASE)


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    above: int  # lines before the names
    end: int  # lines before the data: those above, the names, and any line of units
    units: bool
    width: int  # the most cells in any of the first rows


def records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_header(head: list[str], target: str, delimiter: str | None) -> Header:
    """Of the lines that name the target, under any delimiter, the one with the most names."""

    def names_target(candidate: tuple[list[str], int, str]) -> bool:
        return len(candidate[0]) > 1 and _folded(target) in map(_folded, candidate[0])

    candidates = list(_candidates(head, delimiter or _DELIMITERS))
    if not candidates:
        raise ValueError("The file is empty.")
    likely = list(filter(names_target, candidates)) or candidates
    names, above, delimiter = max(likely, key=lambda candidate: _words(candidate[0]))
    if len(names) < 2:
        raise ValueError(
            "The file has one column, and a fit needs a target and a feature. If something other "
            "than a comma, semicolon, tab or bar separates its columns, pass it as --delimiter."
        )
    earlier = records(head[:above], delimiter)
    if not _may_be_names(names) or any(_numbers(row) > max(2, len(names) / 2) for row in earlier):
        raise ValueError(
            f"No line above the data names a column {target!r}. The file needs a header line, "
            "and --target takes a name from it."
        )
    rows = records(head[above:], delimiter)
    next(rows)
    end, below = above + rows.line_num, next(rows, [])
    units, after_units = not _numbers(below) and _words(below) > 0, above + rows.line_num
    rest = list(itertools.islice(rows, 20))
    units = units and _words(below) > max(map(_words, rest), default=len(below))
    width = max(map(len, [names, below, *rest]))
    names = [name.strip() for name in names]
    return Header(names, delimiter, above, after_units if units else end, units, width)


def _candidates(head: list[str], delimiters: str) -> Iterator[tuple[list[str], int, str]]:
    # Each line gets a fresh start, so that a lone quote in a title swallows nothing.
    for line, delimiter in itertools.product(range(len(head)), delimiters):
        if head[line].strip():
            yield next(records(head[line:], delimiter)), line, delimiter


def _numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _words(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells) - _numbers(cells)


def _may_be_names(cells: Sequence[str]) -> bool:
    """pandas numbers the columns that have no names."""
    given = [cell for cell in cells if cell]
    return _words(cells) > 0 or given == [str(i) for i in range(len(given))]


def _folded(name: str) -> str:
    return re.sub(r"[\s_#]", "", unicodedata.normalize("NFKC", name).casefold())


def _matches(name: str, names: Sequence[str]) -> list[int]:
    """The columns with that name, or else with it in another letter case or spacing."""
    named = [(i, other) for i, other in enumerate(names) if other]
    exact = [i for i, other in named if other == name.strip()]
    return exact or [i for i, other in named if _folded(other) == _folded(name)]


def columns_named(given: Iterable[str], names: Sequence[str]) -> list[int]:
    """Each of `given` is one name, or several with commas between them."""
    found = []
    for text in given:
        for name in [text] if _matches(text, names) else filter(str.strip, text.split(",")):
            found += matching_columns(name, names)
    return list(dict.fromkeys(found))


def matching_columns(name: str, names: Sequence[str]) -> list[int]:
    if found := _matches(name, names):
        return found
    raise ValueError(f"There is no column {name!r}. The columns are {listed(names, 40)}.")


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(f"{name[:60]!r}" for name in names[:most]) + more
