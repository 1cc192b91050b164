"""A file's numbers, handed out a block of rows at a time."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxgd.cli.columns import Choice, choose, target_column
from jaxgd.cli.header import listed
from jaxgd.cli.sources import Request, Source, opened
from jaxgd.cli.survey import Survey, survey
from jaxgd.core.linear import Linear

BLOCK_CELLS = 2**20
MOST_CELLS_HELD = 2**24
_TOTAL = re.compile(r"\W*(grand )?(totals?|sum)\b", re.IGNORECASE)

Blocks = Callable[[], Iterator[np.ndarray]]


@dataclass(frozen=True)
class Table:
    """The complete rows. A block has the features' columns, and then the target's."""

    features: list[str]
    target: str
    blocks: Blocks
    rows: int
    rows_left_out: int
    columns_left_out: dict[str, str]
    classes: tuple[str, str] | None
    notices: list[str]

    @property
    def cells(self) -> int:
        return self.rows * (len(self.features) + 1)

    @property
    def fits_in_memory(self) -> bool:
        return self.cells <= MOST_CELLS_HELD

    def whole(self, units: "Units") -> tuple[np.ndarray, np.ndarray]:
        """X and y."""
        X, y, end = np.empty((self.rows, len(self.features))), np.empty(self.rows), 0
        for block in map(units.standardise, self.blocks()):
            start, end = end, end + len(block)
            X[start:end], y[start:end] = block[:, :-1], block[:, -1]
        return X, y

    def error(self, model: Linear) -> float:
        """The root mean squared error."""
        residuals = (model.predict(block[:, :-1]) - block[:, -1] for block in self.blocks())
        return math.hypot(*map(np.hypot.reduce, residuals)) / math.sqrt(self.rows)

    @functools.cached_property
    def units(self) -> "Units":
        origin = next(self.blocks())[0]  # which makes a constant column's mean exact
        with np.errstate(over="ignore", invalid="ignore"):
            mean = origin + sum((block - origin).sum(0) for block in self.blocks()) / self.rows
            peak = np.max([np.abs(block - mean).max(0) for block in self.blocks()], 0)
            peak = np.where(peak > 0, peak, 1)  # which keeps the squares in range
            squares = sum((((block - mean) / peak) ** 2).sum(0) for block in self.blocks())
        return Units(mean, peak * np.where(squares, np.sqrt(squares / self.rows), 1))


@dataclass(frozen=True)
class Units:
    """Each column's mean and standard deviation, the target's last."""

    mean: np.ndarray
    scale: np.ndarray

    def standardise(self, block: np.ndarray) -> np.ndarray:
        return (block - self.mean) / self.scale

    def but_the_target(self) -> "Units":
        return Units(np.append(self.mean[:-1], 0), np.append(self.scale[:-1], 1))

    def restore(self, model: Linear) -> Linear:
        """A model of standardised columns, or a stack of them, in the file's own units."""
        coef = np.asarray(model.coef) * (self.scale[-1] / self.scale[:-1])
        level = self.mean[-1] + self.scale[-1] * np.asarray(model.intercept)
        return Linear(coef, level - coef @ self.mean[:-1])


@contextlib.contextmanager
def read(request: Request, two_classes: bool = False) -> Iterator[Table]:
    with opened(request) as source:
        target_column(source, request.target)  # a misspelling need not wait for the survey
        surveyed = survey(source)
        yield _table(surveyed, choose(surveyed, request, two_classes))


def _table(survey: Survey, choice: Choice) -> Table:
    source, width = survey.source, len(choice.columns)
    names = [source.names[column] for column in choice.columns]
    # As one long column, which DuckDB spills to disk however wide the table is.
    source.ask(f"""
        CREATE TABLE numbers AS
        SELECT coalesce(unnest([row, {", ".join(choice.expressions)}]::DOUBLE[]), 'NaN') AS value
        FROM cells WHERE {survey.data_rows}
    """)
    rows = source.ask("SELECT count(*) FROM numbers")[0][0] // (width + 1)
    notices = _notices(survey, choice)
    if rows and _ends_with_totals(survey, rows, width):
        rows -= 1
        notices.append("Left out the last row, which holds the totals of the others.")

    complete, gaps = 0, np.zeros(width, int)
    for numbers, block in _stored(source, rows, width):
        for row, column in np.argwhere(np.isinf(block))[:1]:
            place = source.place(int(numbers[row]))
            raise ValueError(
                f"Column {names[column]!r} is infinite on {place}: correct or empty it."
            )
        gaps += np.isnan(block).sum(0)
        complete += int((~np.isnan(block).any(1)).sum())
    gappy = listed([names[column] for column in np.argsort(-gaps, kind="stable") if gaps[column]])
    if not complete:
        cause = f"Every row has an empty cell, in {gappy}: leave columns out with --ignore."
        raise ValueError(cause if rows else "The file has no rows.")
    if complete < rows:
        notices.append(
            f"Left out {rows - complete:,} of {rows:,} rows, for empty cells in {gappy}."
        )

    def blocks() -> Iterator[np.ndarray]:
        kept = (block[~np.isnan(block).any(1)] for _, block in _stored(source, rows, width))
        return filter(len, kept)

    outcome = complete, rows - complete, choice.left_out, choice.classes, notices
    return Table(names[:-1], names[-1], blocks, *outcome)


def _stored(
    source: Source, rows: int, width: int, first: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of the rows' numbers in the file, and their values."""
    size = max(1, BLOCK_CELLS // width)
    for start in range(first, rows, size):
        low, high = (row * (width + 1) for row in (start, min(start + size, rows)))
        query = f"FROM numbers WHERE rowid >= {low} AND rowid < {high}"
        block = source.database.execute(query).fetchnumpy()["value"].reshape(-1, width + 1)
        yield block[:, 0], block[:, 1:]


def _ends_with_totals(survey: Survey, rows: int, width: int) -> bool:
    """Whether the last row sums the others: in most columns, or in one and by its label."""
    total, terms = np.zeros(width), np.zeros(width)
    with np.errstate(all="ignore"):
        for _, block in _stored(survey.source, rows - 1, width):
            total, terms = total + np.nansum(block, 0), terms + (np.abs(block) > 0).sum(0)
        number, last = next(_stored(survey.source, rows, width, rows - 1))
        sums = np.isclose(last[0], total, rtol=1e-3, atol=0) & (total != 0)
    words = (cells for column in list(survey.columns) for cells in survey.of(column, "word"))
    labelled = any(cells.last == number[0] and _TOTAL.match(cells.last_example) for cells in words)
    return bool(any(sums & (terms > 1)) if labelled else sum(sums & (terms > 5)) > width / 2)


def _notices(survey: Survey, choice: Choice) -> list[str]:
    notices, header = [], survey.source.header
    if header and header.above:
        notices.append(f"Took line {header.above + 1} as the header.")
    if header and header.units:
        notices.append(f"Left out line {header.end}, which has no numbers, as units.")
    if survey.notes_below:
        notices.append("Left out the text below the last row of numbers.")
    for why in dict.fromkeys(choice.left_out.values()):
        names = [name for name, cause in choice.left_out.items() if cause == why]
        notices.append(f"Left out {listed(names, len(names))}: {why}.")
    return notices
