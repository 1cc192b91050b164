"""Puts a user's file before DuckDB, as the view `cells` with columns `row`, `c0`, `c1`, ...

DuckDB sees only a copy in a scratch folder, so it cannot take the name for a URL or a pattern.
No text of the user's is ever part of a query: it goes in as a parameter.
"""

import contextlib
import csv
import gzip
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxgd.cli.reading.cells import MACROS
from jaxgd.cli.reading.header import HEAD_LINES, Header, find_header, records, single_spaced
from jaxgd.core.extras import require

MOST_COLUMNS = 2_000
_LONGEST_ROW = 2_000_000
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,  # rows are numbered in order, which leaves nothing for a second thread
}
# DuckDB drops, in silence, all that follows a quote that is never closed. This last row is blank
# in a sound file, and is an error after such a quote.
_LAST_ROW = '\n"\xa0"\n'


@dataclass(frozen=True)
class Request:
    """What to read. `jaxgd ridge --help` explains each."""

    file: Path
    target: str  # or for a prediction, any column that the file must have
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    missing: Sequence[str] = ()
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    header: bool | None = None
    categorical: Sequence[str] = ()


@dataclass(frozen=True)
class Source:
    database: Any
    names: list[str]
    typed: frozenset[int]  # the columns that hold numbers, where the others hold text
    copy: Path
    header: Header | None  # None for Parquet

    def ask(self, query: str, **parameters: Any) -> list[Any]:
        return self.database.execute(query, parameters).fetchall()

    def place(self, row: int) -> str:
        """Where the user will find a row of `cells`."""
        if self.header is None:
            return f"row {row}"
        starts = (line for line, cells in _lines(self.copy, self.header, False) if cells != [])
        return f"line {next(itertools.islice(starts, row - 1, None))}"


@contextlib.contextmanager
def opened(request: Request) -> Iterator[Source]:
    duckdb, path = require("duckdb", "files"), request.file
    if path.suffix.lower() in (".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
        raise ValueError(f"{path} is a workbook: save the sheet as CSV.")
    with tempfile.TemporaryDirectory(prefix="jaxgd-") as folder:
        settings = _SETTINGS | {"temp_directory": str(Path(folder, "spill"))}
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false;" + MACROS)
            source, copy = None, Path(folder, "copy")
            try:
                if path.suffix.lower() in (".parquet", ".parq", ".pq"):
                    source = _parquet(database, shutil.copyfile(path, copy))
                else:
                    header = _copy_rows(request, copy)
                    source = _delimited(database, copy, header, request.missing)
                yield source
            except duckdb.Error as error:
                cause = str(error).splitlines()[0].replace(str(copy), str(path))
                if source and source.header and "CSV Error" in cause:
                    cause = _malformed(copy, source.header) or cause
                raise ValueError(f"Cannot read {path}: {cause}") from None


def _copy_rows(request: Request, copy: Path) -> Header:
    """Copies what follows the header, as UTF-8 with one kind of line end."""
    path, encoding = request.file, request.encoding
    csv.field_size_limit(_LONGEST_ROW * HEAD_LINES)
    reader: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        name = os.dup(sys.stdin.fileno()) if str(path) == "-" else path
        with reader(name, "rt", encoding=encoding) as file:
            head = [file.readline(_LONGEST_ROW) for _ in range(HEAD_LINES)]
            header = find_header(head, request.target, request.delimiter, request.header)
            with copy.open("w", encoding="utf-8", newline="") as rows:
                lines = itertools.chain(filter(None, head[header.end :]), file)
                if header.width == 1:  # where an empty cell is a blank line
                    lines = (line if line.strip() else '""\n' for line in lines)
                rows.writelines(map(single_spaced, lines) if header.delimiter == " " else lines)
                rows.write(_LAST_ROW)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    return header


def _delimited(database: Any, copy: Path, header: Header, missing: Sequence[str]) -> Source:
    _allow_for(database, header.width)
    # One spare column shows a row that is too long, and NULL shows one that is too short.
    columns = [f"c{i}" for i in range(header.width + 1)]
    file = {"copy": str(copy), "delimiter": header.delimiter, "missing": list(missing)}
    database.execute("SET VARIABLE file = $file", {"file": file})
    blanked = "if(list_contains(getvariable('file').missing, trim(COLUMNS(*))), '', COLUMNS(*))"
    database.execute(f"""
        CREATE VIEW cells AS FROM (
            SELECT row_number() OVER () AS row, {blanked if missing else "*"} FROM read_csv(
                getvariable('file').copy, delim = getvariable('file').delimiter,
                columns = {dict.fromkeys(columns, "VARCHAR")}, auto_detect = false, header = false,
                quote = '"', escape = '"', new_line = '\\n', nullstr = chr(1), null_padding = true,
                parallel = false, hive_partitioning = false, buffer_size = {2 * _LONGEST_ROW}
            )
        ) WHERE CASE WHEN ascii(c0) BETWEEN 33 AND 126 OR {header.width == 1} THEN true
            ELSE tidy(concat({", ".join(columns)})) <> '' END
    """)
    return Source(database, header.names, frozenset(), copy, header)


def _parquet(database: Any, copy: Path) -> Source:
    file = database.read_parquet(str(copy), hive_partitioning=False)
    _allow_for(database, len(file.columns))
    kinds = [kind.id for kind in file.types]
    numeric = ("int", "integer", "float", "double", "decimal", "boolean")
    typed = frozenset(i for i, kind in enumerate(kinds) if kind.endswith(numeric))
    columns = (
        f"#{i + 1}::DOUBLE AS c{i}" if i in typed else f"coalesce(#{i + 1}::VARCHAR, '') AS c{i}"
        for i in range(len(kinds))
    )
    file.project(f"row_number() OVER () AS row, {', '.join(columns)}").create_view("cells")
    # DuckDB renames a column whose name differs from another's only in letter case.
    stored = database.execute("SELECT name FROM parquet_schema(?)", [str(copy)]).fetchall()[1:]
    names = [name for (name,) in stored] if len(stored) == len(kinds) else file.columns
    names = ["" if name.startswith("__index_level_") else name.strip() for name in names]
    return Source(database, names, typed, copy, None)


def _allow_for(database: Any, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"The file has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Load it in Python and call jaxgd.linalg.ridge."
        )
    database.execute(f"SET memory_limit = '{128 + columns // 2}MB'")


def _lines(copy: Path, header: Header, strict: bool) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line in the user's file, and its cells: None if it cannot be split."""
    with copy.open(encoding="utf-8") as file:
        rows = records(file, header.delimiter, strict)
        line = header.end + 1
        try:
            for cells in rows:
                yield line, cells
                line = header.end + rows.line_num + 1
        except csv.Error:
            yield line, None


def _malformed(copy: Path, header: Header) -> str | None:
    for line, cells in _lines(copy, header, True):
        if cells is None:
            return f'line {line} has a stray quote. Close it, or write it as "" inside quotes.'
        if len(cells) > header.width + 1:
            return too_many_cells(f"line {line}")
    return None


def too_many_cells(place: str) -> str:
    return (
        f"{place} has more cells than the header has names. Name every column, and put quotes "
        "around any cell that holds the delimiter."
    )
