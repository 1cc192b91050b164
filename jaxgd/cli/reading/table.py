"""A file's numbers, handed out a block of rows at a time."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxgd.cli.reading.columns import Choice, choose, target_column
from jaxgd.cli.reading.header import listed
from jaxgd.cli.reading.sources import Request, opened
from jaxgd.cli.reading.survey import Survey, survey
from jaxgd.core.linear import Linear
from jaxgd.core.tuning import tuning

_LARGEST = 1e100  # so that sums of squares stay finite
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
        return self.cells <= tuning().held_cells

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
        mean = origin + sum((block - origin).sum(0) for block in self.blocks()) / self.rows
        lengths = np.hypot.reduce([np.hypot.reduce(block - mean) for block in self.blocks()])
        return Units(mean, np.where(lengths, np.abs(lengths) / math.sqrt(self.rows), 1))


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
def read(request: Request, two_classes: bool = False) -> Iterator[Table]:
    with opened(request) as source:
        target_column(source, request.target)  # a misspelling need not wait for the survey
        surveyed = survey(source)
        yield _table(surveyed, choose(surveyed, request, two_classes))


def _table(survey: Survey, choice: Choice) -> Table:
    names = [survey.source.names[column] for column in choice.columns]
    stored, notices = _spool(survey, choice.expressions), _notices(survey, choice)
    if not stored.rows:
        raise ValueError("The file has no rows.")
    if _ends_with_totals(survey, stored):
        stored = replace(stored, rows=stored.rows - 1)
        notices.append("Left out the last row, which holds the totals of the others.")

    dropped, gaps = 0, np.zeros(len(names), int)
    for numbers, block in stored.blocks():
        for row, column in np.argwhere(np.abs(block) > _LARGEST)[:1]:
            raise ValueError(
                f"Column {names[column]!r} has {block[row, column]:g} on "
                f"{survey.source.place(int(numbers[row]))}, which is too large to fit. Correct it."
            )
        empty = np.isnan(block)
        dropped, gaps = dropped + int(empty.any(1).sum()), gaps + empty.sum(0)
    gappy = listed([names[column] for column in np.argsort(-gaps, kind="stable") if gaps[column]])
    if dropped == stored.rows:
        raise ValueError(f"Every row has an empty cell, in {gappy}: use --ignore or --features.")
    if dropped:
        notices.append(f"Left out {dropped:,} of {stored.rows:,} rows, for empty cells in {gappy}.")

    def blocks() -> Iterator[np.ndarray]:
        return filter(len, (block[~np.isnan(block).any(1)] for _, block in stored.blocks()))

    outcome = stored.rows - dropped, dropped, choice.left_out, choice.classes, notices
    return Table(names[:-1], names[-1], blocks, *outcome)


def _spool(survey: Survey, expressions: list[str]) -> Spool:
    source = survey.source
    # As one long column, which DuckDB spills to disk however wide the table is.
    ((cells,),) = source.ask(f"""
        CREATE TABLE numbers AS
        SELECT coalesce(unnest([row, {", ".join(expressions)}]::DOUBLE[]), 'NaN') AS value
        FROM cells WHERE {survey.data_rows}
    """)
    path, size = source.copy.with_name("numbers"), tuning().block_cells
    with path.open("wb") as file:
        for start in range(0, cells, size):
            query = f"FROM numbers WHERE rowid >= {start} AND rowid < {start + size}"
            source.database.execute(query).fetchnumpy()["value"].tofile(file)
    source.ask("DROP TABLE numbers")
    return Spool(path, cells // (len(expressions) + 1), len(expressions))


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
