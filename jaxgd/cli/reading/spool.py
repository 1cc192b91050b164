"""The chosen columns' numbers, in a scratch file that can be read again in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxgd.cli.reading.survey import Survey
from jaxgd.core.tuning import tuning


@dataclass(frozen=True)
class Spool:
    """Each row is its number in the file and then its values, NaN where they are empty."""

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


def spool(survey: Survey, expressions: list[str]) -> Spool:
    source = survey.source
    # As one long column, which DuckDB spills to disk however wide the table is.
    ((cells,),) = source.ask(f"""
        CREATE TABLE numbers AS
        SELECT coalesce(unnest([row, {", ".join(expressions)}]::DOUBLE[]), 'NaN') AS value
        FROM cells WHERE {survey.data_rows}
    """)
    path = source.copy.with_name("numbers")
    with path.open("wb") as file:
        for start in range(0, cells, tuning().block_cells):
            query = (
                f"FROM numbers WHERE rowid >= {start} AND rowid < {start + tuning().block_cells}"
            )
            source.database.execute(query).fetchnumpy()["value"].tofile(file)
    source.ask("DROP TABLE numbers")
    return Spool(path, cells // (len(expressions) + 1), len(expressions))
