"""Looks at every cell of a file, and decides what each column holds or says why it cannot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgd.cli.reading.cells import NUMBER_KINDS
from jaxgd.cli.reading.sources import Source, too_many_cells


class Cells(NamedTuple):
    """Those of one kind in one column."""

    column: int
    kind: str
    notation: str
    plain: bool  # DuckDB's own cast reads them
    size: int
    first: int  # rows
    last: int
    example: str  # the first
    last_example: str


@dataclass(frozen=True)
class Survey:
    source: Source
    columns: dict[int, list[Cells]]
    data_rows: str  # a condition that leaves out any notes below the last number
    notes_below: bool

    def of(self, column: int, *kinds: str) -> list[Cells]:
        return [cells for cells in self.columns[column] if cells.kind in kinds]

    def count(self, column: int, *kinds: str) -> int:
        return sum(cells.size for cells in self.of(column, *kinds))

    def holds_numbers(self, column: int) -> bool:
        numbers = self.count(column, *NUMBER_KINDS)
        return column in self.source.typed or 0 < numbers >= self.count(column, "word")

    def is_plain(self, column: int) -> bool:
        return all(cells.plain for cells in self.of(column, *NUMBER_KINDS))

    def cite(self, cells: Cells) -> str:
        name, place = self.source.names[cells.column], self.source.place(cells.first)
        return f"{name!r} has {cells.example[:40]!r} on {place}"

    def check_numbers(self, column: int, if_text: str, remedy: str = "") -> None:
        words = self.of(column, "word")
        if not self.holds_numbers(column):
            if not words:
                raise ValueError(f"Column {self.source.names[column]!r} is empty.")
            raise ValueError(f"Column {self.cite(words[0])}: it holds text, not numbers. {if_text}")
        if words:
            size = self.count(column, "word")
            others = f", and {size - 1:,} more such cells" * (size > 1)
            raise ValueError(
                f"Column {self.cite(words[0])}, which is not a number{others}. Correct it, or "
                f"have it count as empty with --missing{remedy}."
            )
        firsts = {cells.notation: cells for cells in self.of(column, *NUMBER_KINDS)[::-1]}
        if not firsts.keys() & {"%", "true/false"}:
            firsts.pop("", None)  # a price may go without its sign
        if len(firsts) > 1:
            one, other, *_ = sorted(firsts.values(), key=lambda cells: cells.first)
            raise ValueError(
                f"Column {self.cite(one)}, but {self.cite(other)}. Write its numbers one way."
            )

    def decimal_mark(self, columns: Sequence[int], given: str | None) -> str:
        """The one that the file's numbers show, or else the one that the user gave."""

        def first(kind: str, columns: Sequence[int]) -> Cells | None:
            return next((cells for column in columns for cells in self.of(column, kind)), None)

        shown = {mark: cells for mark in ".," if (cells := first(mark, columns))}
        if len(shown) == 2:
            raise ValueError(
                f"Column {self.cite(shown['.'])}, but {self.cite(shown[','])}. Write every "
                "number with the same decimal mark, or leave a column out with --ignore."
            )
        if given and shown and given not in shown:
            raise ValueError(
                f"Column {self.cite(*shown.values())}, which does not fit --decimal '{given}'."
            )
        if given or shown:
            return given or next(iter(shown))
        unused = list(filter(self.holds_numbers, list(self.columns)))
        if len(elsewhere := [mark for mark in ".," if first(mark, unused)]) == 1:
            return elsewhere[0]
        # Between commas, 1.234 is a decimal number: those who group with points use semicolons.
        sure = self.source.header is None or self.source.header.delimiter == ","
        if doubt := first(",?", columns) or (not sure and first(".?", columns)):
            raise ValueError(
                f"Column {self.cite(doubt)}, and nothing in the file shows whether that mark is "
                "decimal or groups thousands. Name the decimal mark: --decimal . or --decimal ,"
            )
        return "."


def survey(source: Source, has_target: bool = True) -> Survey:
    width = source.header.width + 1 if source.header else len(source.names)
    written = [column for column in range(width) if column not in source.typed]
    groups = _cells(source, written) if written else []
    data_rows, below = "true", False
    if source.header:
        numbers = [cells.last for cells in groups if cells.kind in NUMBER_KINDS]
        words = [c.last for c in groups if c.kind == "word" and (c.column or not numbers)]
        if not (last_row := max(numbers + words * (not (has_target and numbers)), default=0)):
            raise ValueError("There are no numbers below the header.")
        data_rows, below = (
            f"row <= {last_row}",
            any(cells.last > last_row for cells in groups if cells.kind not in ("empty", "absent")),
        )
        groups = [cells for cells in groups if cells.first <= last_row]
        _check_row_lengths(source, groups)
    columns = defaultdict(list)
    for cells in groups:
        columns[cells.column].append(cells)
    return Survey(source, columns, data_rows, below)


def _cells(source: Source, columns: list[int]) -> list[Cells]:
    names = ", ".join(f"c{column}" for column in columns)
    rows = source.ask(f"""
        WITH long AS (SELECT row, unnest({columns}) AS place, unnest([{names}]) AS cell FROM cells),
        quick AS (SELECT *, plain_kind(cell) AS known FROM long),
        slow AS (SELECT *, CASE WHEN known IS NULL THEN bare(cell) END AS text FROM quick)
        SELECT place, coalesce(known, bare_kind(text)),
            notation(cell, text), known IS NOT NULL,
            count(*), min(row) AS first_row, max(row), first(cell), last(cell)
        FROM slow GROUP BY ALL ORDER BY first_row, place
    """)
    return [Cells(*row) for row in rows]


def _check_row_lengths(source: Source, groups: list[Cells]) -> None:
    last_named = max(column for column, name in enumerate(source.names) if name)
    for cells in groups:
        if cells.column >= len(source.names) and cells.kind not in ("absent", "empty"):
            raise ValueError(too_many_cells(source.place(cells.first)).capitalize())
        if cells.column == last_named and cells.kind == "absent":
            raise ValueError(
                f"{source.place(cells.first).capitalize()} has fewer cells than the header has "
                "names. Complete it or remove it."
            )
