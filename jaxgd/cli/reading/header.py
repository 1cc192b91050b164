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
_CELL = re.compile(r'"(?:[^"]|"")*"(?!\S)|[^ \t\n]+')


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    above: int  # lines before the names
    end: int  # lines before the data: those above, the names, and any line of units
    units: bool
    width: int  # the most cells in any of the first rows


def records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    lines = map(single_spaced, lines) if delimiter == " " else lines
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def single_spaced(line: str) -> str:
    return " ".join(_CELL.findall(line)) + "\n"


def find_header(head: list[str], key: str, delimiter: str | None, named: bool | None) -> Header:
    """Of the lines that name the column `key`, the one with the most names. Spaces come last."""
    if not (candidates := list(_candidates(head, delimiter or _DELIMITERS + " "))):
        raise ValueError("The file is empty.")

    def rank(candidate: tuple[list[str], int, str]) -> tuple[Any, ...]:
        cells, _, mark = candidate
        return bool(_matches(key, cells)), len(cells) > 1 and mark != " ", _words(cells)

    names, above, mark = max(candidates, key=rank)
    rows = records(head[above:], mark)
    next(rows)
    end, below = above + rows.line_num, next(rows, [])
    # By position, if the key is one and nothing shows a header. A comma may be a decimal mark.
    first = (own for own in candidates if own[1] == candidates[0][1])
    cells, _, own = max(first, key=lambda own: (len(own[0]) > 1, own[2] in ";\t|", own[2] != " "))
    is_shown = any(
        _words([name]) and _numbers([cell]) for name, cell in zip(names, below, strict=False)
    )
    if named is None and key.isdecimal() and int(key) <= len(cells) and not is_shown:
        if _words(cells) and key in cells:
            raise ValueError(f"{key} may be a name or a position: pass --header or --no-header.")
        named = _is_numbered(cells)
    if named is False:
        return Header([str(i + 1) for i in range(len(cells))], own, 0, 0, False, len(cells))
    earlier = any(_numbers(row) > max(2, len(names) / 2) for row in records(head[:above], mark))
    if not named and (earlier or not (_words(names) or _is_numbered(names))):
        raise ValueError(
            f"No line above the data names a column {key!r}. If the file has no header, name its "
            "columns by position, from 1."
        )
    units, after_units = not _numbers(below) and _words(below) > 0, above + rows.line_num
    rest = list(itertools.islice(filter(None, rows), 20))
    units = units and not {"na", "n/a", "nan", "null"} & {*map(_folded, below)}
    units = units and _words(below) > max(map(_words, rest), default=len(below))
    names = [name.strip() for name in names]
    if mark in " \t" and {len(row) for row in (below, *rest)} == {len(names) + 1}:
        names = ["", *names] if below[-1] else names  # as R writes row names
    names = names[1:] if mark == " " and names[0] == "#" and len(names) > len(below) else names
    return Header(
        names,
        mark,
        above,
        after_units if units else end,
        units,
        max(map(len, [names, below, *rest])),
    )


def _candidates(head: list[str], delimiters: str) -> Iterator[tuple[list[str], int, str]]:
    # Each line gets a fresh start, so that a lone quote in a title swallows nothing.
    for line, delimiter in itertools.product(range(len(head)), delimiters):
        if head[line].strip():
            yield next(records(head[line:], delimiter)), line, delimiter


def _numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _words(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells) - _numbers(cells)


def _is_numbered(cells: Sequence[str]) -> bool:
    """pandas numbers the columns that have no names."""
    return (given := [cell for cell in cells if cell]) == [str(i) for i in range(len(given))]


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
    hint = " If something else separates them, pass it as --delimiter." * (len(names) == 1)
    raise ValueError(f"There is no column {name!r}. The columns are {listed(names, 40)}.{hint}")


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(f"{name[:60]!r}" for name in names[:most]) + more
