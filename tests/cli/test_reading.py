"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgd.cli.reading.sources import MOST_COLUMNS, Request, opened
from jaxgd.cli.reading.table import read

# price = 2 area - 3 age + 100
ROWS = [("Ash", 1250.5, -2), ("Elm", 980, 14), ("Oak", 2100.25, 7), ("Fir", 1500, 30)]
ROWS = [(town, area, age, 2 * area - 3 * age + 100) for town, area, age in ROWS]
MODEL = {"area": 2, "age": -3, "intercept": 100}
HEADER = "town,area,age,price"


def table(number="{:g}".format, separator=",", header=HEADER):
    lines = [separator.join([town, *map(number, numbers)]) for town, *numbers in ROWS]
    return "\n".join([header.replace(",", separator), *lines, ""])


def spelled(template, marks=",."):
    return lambda value: template.format(value).translate(str.maketrans(",.", marks))


CLEAN = table()
SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff"
    + "".join(line[line.index(",") + 1 :] for line in io.StringIO(CLEAN)),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 3).replace("\r", "\r\n", 1).rstrip(),
    "tabs": table(separator="\t"),
    "runs of spaces": "".join(f"  {line}" for line in io.StringIO(table("{:<9g}".format, "  "))),
    "spaces and quotes": table(separator=" ").replace("Elm", '"Elm ""and"" Yew"'),
    "row names": table(separator=" ", header="area,age,price"),
    "row names before tabs": table(separator="\t", header="area,age,price"),
    "printed by pandas": pd.read_csv(io.StringIO(CLEAN)).to_string(),
    "saved by NumPy": "# " + table(separator=" "),
    "bars": table(separator="|"),
    "decimal commas": table(spelled("{:g}", ".,"), ";"),
    "quoted decimal commas": table(spelled('"{:g}"', ".,")),
    "thousands commas": table('"{:,.2f}"'.format),
    "thousands points": table(spelled("{:,.2f}", ".,"), ";"),
    "thousands spaces": table(spelled("{:,g}", "\xa0,"), ";"),
    "three decimals": table("{:.3f}".format, ";"),
    "three decimals after a comma": table(spelled("{:.3f}", ".,"), ";"),
    "exponents": table("{:.6E}".format),
    "an exponent among decimal commas": table(spelled("{:g}", ".,"), ";").replace("980", "9.80e2"),
    "currency": table('"${:,.2f}"'.format),
    "percentages": table(lambda value: f"{100 * value:g}%"),
    "typographic minus": CLEAN.replace("-", "−"),
    "accountants' minus": CLEAN.replace("-2", "(2)"),
    "quoted numbers": table('"{:g}"'.format),
    "spaces": table(" {:g} ".format, ", "),
    "title": 'Prices, 5" and over\n"Draft\n\n' + CLEAN,
    "details that name the target": "Target,price,,\nRows,4,,\n" + CLEAN,
    "delimiter line": "sep=;\n" + table(separator=";"),
    "two header rows": ",house,,\n" + CLEAN,
    "units": table(header=HEADER + "\n,m2,years,EUR"),
    "empty rows": CLEAN.replace("\nOak", "\n\n  \n,,,\nOak") + "\n,,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in the rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "note below": CLEAN + "\nSource: the land registry, all towns\n",
    "totals": CLEAN + "Total,5830.75,49,11914.5\n",
    "line break in a cell": CLEAN.replace("Elm", '"Elm,\n\n""upper"""'),
    "spaces in names": table(header="town , area,age ,  PRICE "),
    "index of pandas": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
    "gaps": CLEAN + "Yew,,1,5\nBay,NA,1,5\nBox,1,NaN,5\nIvy,1,1,#N/A\n",
    "empty column": CLEAN.replace("\n", ",\n").replace(",\n", ",notes\n", 1),
}


@pytest.fixture
def ridge(jaxgd):
    return lambda path, *flags: jaxgd("ridge", path, "--target=price", "--lam=0", "--json", *flags)


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_ordinary_variations_give_the_clean_result(ridge, saved, text):
    outcome = ridge(saved(text))
    assert outcome.model == pytest.approx(MODEL)
    assert outcome.json["rows"] == 4


REFUSED = {
    "stray word": (CLEAN.replace("2100.25", "soon"), ["'area'", "'soon'", "line 4"]),
    "stray word, lower down": (
        "Title\n\n" + CLEAN.replace("Ash", '"A\nsh"').replace("Oak,2100.25", "\n,,,\nOak,?"),
        ["'?'", "line 9", "--missing"],
    ),
    "stray word in the target": (CLEAN.replace("2018", "sold"), ["'price'", "line 3"]),
    "stray true": (CLEAN.replace("980", "true"), ["'true'", "line 3"]),
    "stray percentage": (CLEAN.replace("980", "98%"), ["'98%'", "line 3"]),
    "underscore": (CLEAN.replace("980", "9_80"), ["'9_80'", "line 3"]),
    "infinity": (CLEAN.replace("980", "inf"), ["'inf'", "line 3"]),
    "overflow": (CLEAN.replace("980", "1e999"), ["'area'", "line 3", "too large"]),
    "two currencies": (CLEAN.replace("980", "$980").replace("1500", "1500 €"), ["$980", "€"]),
    "two decimal marks": (CLEAN.replace("980", '"98,5"'), ["'98,5' on line 3", "'1250.5'"]),
    "bare decimal comma": (CLEAN.replace("980", "98,5"), ["Line 3", "more cells"]),
    "late long row": (CLEAN + "A,1,2,3\n" * 30 + "A,1,2,3,4,5\n", ["line 36", "more cells"]),
    "short row": (CLEAN.replace("980,", ""), ["Line 3", "fewer cells"]),
    "open quote": (CLEAN.replace("Oak", '"Oak'), ["line 4", "quote"]),
    "repeated header": (CLEAN + CLEAN, ["'price' on line 6"]),
    "repeated name": (table(header="town,area,area,price"), ["2 columns are named 'area'"]),
    "two targets": (table(header="town,area,Price,PRICE"), ["'Price', 'PRICE'"]),
    "no target": (table(header="town,area,age,cost"), ["no column 'price'", "'cost'"]),
    "no header": ("1,2,3\n4,5,6\n", ["header"]),
    "text target": (table(header="price,area,age,cost"), ["'Ash'", "text", "logistic"]),
    "no features": ("town,price\nAsh,1\nElm,2\n", ["'town' is left out: text"]),
    "no complete row": ("a,b,price\n1,,3\n,2,3\n", ["Every row", "'a', 'b'"]),
    "one column": ("area:price\n1:2\n", ["--delimiter"]),
    "only a header": (HEADER, ["no numbers"]),
    "nothing": ("", ["empty"]),
    "too wide": ("price" + ",a" * MOST_COLUMNS + "\n1,2\n", ["limit is 2,000"]),
}


@pytest.mark.parametrize(("text", "words"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_gets_one_message_with_the_cause(ridge, saved, text, words):
    message = ridge(saved(text)).message
    assert all(word in message for word in words), message


@pytest.mark.parametrize("text", ["x;price\n1.500;3\n2.500;5\n", 'x,price\n"1,500",3\n"2,500",5\n'])
def test_a_flag_settles_a_mark_that_may_group_thousands(ridge, saved, text):
    path, (mark, other) = saved(text), ".," if "." in text else ",."
    assert "--decimal" in ridge(path).message
    assert ridge(path, "--decimal", mark).json["coef"] == pytest.approx({"x": 2})
    assert ridge(path, "--decimal", other).json["coef"] == pytest.approx({"x": 0.002})


def test_a_flag_cannot_contradict_the_file(ridge, saved):
    assert "'1250.5' on line 2" in ridge(saved(CLEAN), "--decimal", ",").message


def test_flags_name_the_encoding_the_delimiter_and_the_missing(ridge, saved):
    text = table(separator=":", header="town,größe,age,price") + "Yew:?:1:5\nBay:1:-999:5\n"
    path = saved(text, encoding="cp1252")
    assert "--encoding" in ridge(path).message
    flags = "--encoding=cp1252", "--delimiter=:", "--missing=?", "--missing=-999"
    assert ridge(path, *flags).json["coef"] == pytest.approx({"größe": 2, "age": -3})


def test_what_is_left_out_is_named_and_counted(ridge, saved):
    outcome = ridge(saved(SAME["gaps"]))
    assert outcome.json["left_out"] == {"columns": {"town": "text"}, "rows": 4}
    assert "'town'" in outcome.err
    assert "4 of 8 rows" in outcome.err


def test_a_last_row_is_kept_unless_it_sums_the_others(ridge, saved):
    assert ridge(saved(CLEAN + "Total,10,0,120\n")).json["rows"] == 5
    rows = [(x, x * x, 5 - x) for x in range(1, 9)]
    text = "a,b,price\n" + "".join(f"{a},{b},{c}\n" for a, b, c in [*rows, np.sum(rows, 0)])
    assert ridge(saved(text)).json["rows"] == 8


def test_features_are_chosen_by_name_in_the_order_given(ridge, saved):
    path = saved(CLEAN + "Yew,1,soon,102\n" * 2)
    assert list(ridge(path, "--ignore", "AGE").json["coef"]) == ["area"]
    path = saved(CLEAN)
    assert list(ridge(path, "--features", "age,Area").json["coef"]) == ["age", "area"]
    assert "text" in ridge(path, "--features", "town").message
    assert "is the target" in ridge(path, "--features", "area", "price").message
    assert "no column 'size'" in ridge(path, "--ignore", "size").message


@pytest.mark.parametrize("name", ["t[1].csv", "it's *.csv", "year=2020/T.TXT", "t?.parquet"])
def test_a_file_name_is_only_a_name(ridge, saved, name):
    saved("area,price\n1,1\n2,7\n", "t1.csv")
    path = saved(CLEAN, name)
    if name.endswith("parquet"):
        pd.read_csv(io.StringIO(CLEAN)).to_parquet(path)
    assert ridge(path).model == pytest.approx(MODEL)


def test_duckdb_may_fetch_nothing(saved):
    with opened(Request(saved(CLEAN), "price")) as source:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
        assert source.ask(query) == [("false",), ("false",)]


def test_gzip(ridge, tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert ridge(tmp_path / "t.csv.gz").model == pytest.approx(MODEL)


def test_parquet_with_every_kind_of_column(ridge, tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3, 5, 8, None], "X": ["1", "0", "2", "7", "1", "1"]})
    frame["new"] = [True, False, False, True, True, False]
    frame["price"] = np.float32(2 * frame.x - frame.X.astype(int) + 4 * frame.new)
    frame["day"], frame["town"] = pd.date_range("2024-01-01", periods=6), "Ash"
    frame.set_axis([7, 3, 9, 1, 0, 4]).to_parquet(tmp_path / "t.parquet")
    outcome = ridge(tmp_path / "t.parquet")
    assert outcome.model == pytest.approx({"x": 2, "X": -1, "new": 4, "intercept": 0}, abs=1e-12)
    assert outcome.json["left_out"]["rows"] == 1
    frame.to_csv(tmp_path / "t.csv")
    assert ridge(tmp_path / "t.csv").model == pytest.approx(outcome.model)
    frame.assign(x=[1, 2, np.inf, 4, 5, 6]).to_parquet(tmp_path / "t.parquet")
    assert "row 3" in ridge(tmp_path / "t.parquet").message


def test_parquet_decimals_of_any_width(ridge, tmp_path):
    x = [Decimal(f"{i}.25") for i in (1, -2, 3, 5, 8)]
    for digits in (9, 38, 50):
        kind = (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, 2)
        table = pa.table({"x": pa.array(x, kind), "price": [2 * float(v) + 1 for v in x]})
        pq.write_table(table, tmp_path / "t.parquet")
        assert ridge(tmp_path / "t.parquet").model == pytest.approx({"x": 2, "intercept": 1})


def test_files_that_are_no_tables(ridge, saved, tmp_path):
    assert "No such file" in ridge(tmp_path / "absent.csv").message
    assert "CSV" in ridge(saved("PK", "book.xlsx")).message
    assert "t.parquet" in ridge(saved(CLEAN, "t.parquet")).message


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(*[st.floats(-1e30, 1e30)] * 2, st.text("ab ,;\"'\n")), min_size=1, max_size=6
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
)
def test_every_number_is_read_exactly(tmp_path, tune, rows, delimiter, mark):
    tune(block_cells=7)
    with (tmp_path / "t.csv").open("w", newline="") as file:
        cells = [[*(repr(x).replace(".", mark) for x in row[:2]), row[2]] for row in rows]
        csv.writer(file, delimiter=delimiter).writerows([["x", "y", "note"], *cells])
    with read(Request(tmp_path / "t.csv", "y", decimal=mark)) as numbers:
        assert np.vstack(list(numbers.blocks())).tolist() == [list(row[:2]) for row in rows]
