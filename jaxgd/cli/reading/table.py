"""A file's numbers, handed out a block of rows at a time."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgd.cli.reading.columns import expressions, features_of, levels_of, only_column
from jaxgd.cli.reading.header import columns_named, listed
from jaxgd.cli.reading.sources import Request, opened
from jaxgd.cli.reading.survey import Survey, survey
from jaxgd.core.tuning import tuning

_LARGEST = 1e100  # so that sums of squares stay finite
_TOTAL = re.compile(r"\W*(grand )?(totals?|sum)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """The complete rows. A block has the features, with a category as its place, and the target."""

    features: list[str]
    target: str
    blocks: Callable[[], Iterator[np.ndarray]]
    rows: int
    rows_left_out: int
    columns_left_out: dict[str, str]
    levels: dict[str, list[str]]  # of each categorical feature, and of a target that is text
    notices: list[str]


@dataclass(frozen=True)
class Spool:
    """The chosen columns' numbers, in a scratch file that can be read again in blocks.

    Each row is its number in the file and then its values, NaN where they are empty.
    """

    path: Path
    rows: int
    width: int

    def blocks(self, first: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows' numbers, and their values."""
        length = self.width + 1
        size = max(1, tuning().block_cells // length)
        for start in range(first, self.rows, size):
            count = min(size, self.rows - start) * length
            block = np.fromfile(self.path, count=count, offset=8 * start * length)
            block = block.reshape(-1, length)
            yield block[:, 0], block[:, 1:]


@contextlib.contextmanager
def read(request: Request, two_classes: bool = False) -> Iterator[Columns]:
    with opened(request) as source:
        target = only_column(source, request.target)  # a misspelling need not wait for the survey
        features, left_out = features_of(surveyed := survey(source), request, target)
        coded = set(features) & set(columns_named(request.categorical, source.names))
        levels = {column: levels_of(surveyed, column) for column in coded}
        if two_classes and not surveyed.holds_numbers(target):
            levels[target] = levels_of(surveyed, target, most=2)
        else:
            surveyed.check_numbers(target, "For one of two labels, use jaxgd fit --loss logistic.")
        for column in (column for column in features if column not in coded):
            remedy = ", or leave the column out with --ignore"
            surveyed.check_numbers(column, "Name it in --categorical.", remedy)
        columns = [*features, target]
        stored = _spool(surveyed, columns, levels, request.decimal)
        names, notices = [source.names[column] for column in columns], _notices(surveyed, left_out)
        if _ends_with_totals(surveyed, stored):
            stored = replace(stored, rows=stored.rows - 1)
            notices.append("Left out the last row, which holds the totals of the others.")
        dropped = sum(int(np.isnan(block).any(1).sum()) for _, block in stored.blocks())
        if dropped:
            gaps: Any = sum(np.isnan(block).sum(0) for _, block in stored.blocks())
            gappy = listed([names[i] for i in np.argsort(-gaps, kind="stable") if gaps[i]])
            if dropped == stored.rows:
                raise ValueError(f"Every row has an empty cell, in {gappy}: use --ignore.")
            notices += [
                f"Left out {dropped:,} of {stored.rows:,} rows, for empty cells in {gappy}."
            ]

        def blocks() -> Iterator[np.ndarray]:
            return filter(len, (block[~np.isnan(block).any(1)] for _, block in stored.blocks()))

        named = {source.names[column]: own for column, own in levels.items()}
        yield Columns(
            names[:-1], names[-1], blocks, stored.rows - dropped, dropped, left_out, named, notices
        )


@contextlib.contextmanager
def read_features(
    request: Request, levels: Mapping[str, Sequence[str]]
) -> Iterator[tuple[Spool, list[str]]]:
    """Every row, for a model that has these categories. And the notices."""
    with opened(request) as source:
        columns = {name: only_column(source, name) for name in request.features}
        surveyed, known = survey(source, False), {columns[n]: own for n, own in levels.items()}
        for column in (column for column in columns.values() if column not in known):
            surveyed.check_numbers(column, "The model was fitted on numbers.")
        yield _spool(surveyed, [*columns.values()], known, request.decimal), _notices(surveyed, {})


def _spool(
    survey: Survey, columns: list[int], levels: Mapping[int, Sequence[str]], decimal: str | None
) -> Spool:
    source, own = survey.source, expressions(survey, columns, levels, decimal)
    # As one long column, which DuckDB spills to disk however wide the table is.
    ((cells,),) = source.ask(f"""
        CREATE TABLE numbers AS
        SELECT coalesce(unnest([row, {", ".join(own)}]::DOUBLE[]), 'NaN') AS value
        FROM cells WHERE {survey.data_rows}
    """)
    if not cells:
        raise ValueError("The file has no rows.")
    path, size = source.copy.with_name("numbers"), tuning().block_cells
    with path.open("wb") as file:
        for start in range(0, cells, size):
            query = f"FROM numbers WHERE rowid >= {start} AND rowid < {start + size}"
            source.database.execute(query).fetchnumpy()["value"].tofile(file)
    source.ask("DROP TABLE numbers")
    stored, is_coded = Spool(path, cells // (len(own) + 1), len(own)), np.isin(columns, [*levels])
    for numbers, block in stored.blocks():
        for at, i in np.argwhere((abs(block) > _LARGEST) | (is_coded & (block < 0)))[:1]:
            row, column = int(numbers[at]), columns[i]
            ((cell,),) = source.ask(f"SELECT c{column}::VARCHAR FROM cells WHERE row = {row}")
            cause = "a category that the model has not seen" if is_coded[i] else "too large to fit"
            raise ValueError(
                f"Column {source.names[column]!r} has {cell.strip()[:40]!r} on "
                f"{source.place(row)}, which is {cause}. Correct it."
            )
    return stored


def _ends_with_totals(survey: Survey, stored: Spool) -> bool:
    """Whether the last row sums the others: in most columns, or in one and by its label."""
    total, terms = np.zeros(stored.width), np.zeros(stored.width)
    with np.errstate(all="ignore"):
        for _, block in replace(stored, rows=stored.rows - 1).blocks():
            total, terms = total + np.nansum(block, 0), terms + (np.abs(block) > 0).sum(0)
        (row,), (last,) = next(stored.blocks(stored.rows - 1))
        sums = np.isclose(last, total, rtol=1e-3, atol=0) & (total != 0)
    words = (cells for column in list(survey.columns) for cells in survey.of(column, "word"))
    if any(cells.last == row and _TOTAL.match(cells.last_example) for cells in words):
        return bool((sums & (terms > 1)).any())
    return bool((sums & (terms > 5)).sum() > stored.width / 2)


def _notices(survey: Survey, left_out: dict[str, str]) -> list[str]:
    notices, header = [], survey.source.header
    if header and header.above:
        notices.append(f"Took line {header.above + 1} as the header.")
    if header and not header.end:
        notices.append("Took the file to have no header, and named its columns by position.")
    if header and header.units:
        notices.append(f"Left out line {header.end}, which has no numbers, as units.")
    if survey.notes_below:
        notices.append("Left out the text below the last row of numbers.")
    for why in dict.fromkeys(left_out.values()):
        names = [name for name, cause in left_out.items() if cause == why]
        notices.append(f"Left out {listed(names, len(names))}: {why}.")
    return notices
