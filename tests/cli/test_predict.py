"""Saved models, categories, and tables with no header."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

# price = 2 area + 10 if Elm, or 30 if Oak, + 100
TOWNS = {"Ash": 0, "Elm": 10, "Oak": 30}
TRAINING = "area,town,price\n" + "".join(
    f"{area},{town},{2 * area + TOWNS[town] + 100}\n"
    for area, town in enumerate([*TOWNS, "Oak", "Ash", "Elm"])
)


@pytest.fixture
def model(jaxgd, saved, tmp_path):
    flags = "--target=price", "--categorical", "town", "--lam=0", "--json"
    outcome = jaxgd("ridge", saved(TRAINING + ",Yew,1\n"), *flags, "--output", tmp_path / "m.json")
    assert outcome.model == pytest.approx(
        {"area": 2, "town=Elm": 10, "town=Oak": 30, "intercept": 100}
    )
    return tmp_path / "m.json"


def predictions(outcome):
    assert outcome.code == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


def test_each_row_gets_a_prediction_by_the_names_of_its_columns(jaxgd, saved, model):
    new = saved("note;Town;area\na; oak;1,5\nb;Ash;\nc;Elm;7\nd;Elm;NA\n", "new.csv")
    outcome = jaxgd("predict", model, new)
    assert_allclose(predictions(outcome).prediction, [133, np.nan, 124, np.nan])
    assert "2 of 4 rows" in outcome.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("area,town\n1,Ash\n2,Fir\n", ["'town' has 'Fir' on line 3", "not seen"]),
        ("area,town\n1,Yew\n", ["'Yew'", "not seen"]),
        ("size,town\n1,Ash\n", ["no column 'area'"]),
        ("area,town\nbig,Ash\n", ["'big'", "fitted on numbers"]),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused(jaxgd, saved, model, text, words):
    message = jaxgd("predict", model, saved(text, "new.csv")).message
    assert all(word in message for word in words), message


@pytest.mark.parametrize("text", [TRAINING, "[1]", '{"coef": {"area": 1}, "intercept": 0}', ""])
def test_a_model_that_is_not_ours_is_refused(jaxgd, saved, text):
    assert (
        "is not a jaxgd model" in jaxgd("predict", saved(text, "m.json"), saved(TRAINING)).message
    )


def test_a_model_of_the_first_release_predicts_from_one_column(jaxgd, saved, tmp_path):
    old = {"coef": {"x": 2.0}, "intercept": 1.0, "target": "y", "rows": 3, "left_out": {}}
    path = saved(json.dumps(old), "m.json")
    jaxgd("predict", path, saved("x\n1\n\n3\n"), "--output", tmp_path / "p.csv")
    assert_allclose(pd.read_csv(tmp_path / "p.csv").prediction, [3, np.nan, 7])
    assert (
        "upgrade" in jaxgd("predict", saved(json.dumps(old | {"format": 9}), "m.json"), "-").message
    )


def test_a_classifier_gives_labels_and_probabilities(jaxgd, saved, tmp_path):
    path = saved("g,y\n" + "a,=yes\n" * 3 + "a,no\nb,=yes\n" + "b,no\n" * 4)
    flags = "--target=y", "--categorical=g", "--loss=logistic", "--output", tmp_path / "m.json"
    assert jaxgd("fit", path, *flags).code == 0
    found = predictions(jaxgd("predict", tmp_path / "m.json", saved("g\na\nb\n", "new.csv")))
    assert found.prediction.tolist() == ["'=yes", "no"]
    assert_allclose(found.probability, [1 / 4, 4 / 5], rtol=1e-4)


def test_postcodes_as_categories_give_statsmodels_fit(jaxgd, data, tmp_path):
    path = data / "real/kc_house_data.csv"
    frame = pd.read_csv(path)
    theirs = smf.ols("price ~ sqft_living + C(zipcode)", frame).fit()
    flags = "--features=sqft_living", "--categorical=zipcode", "--output", tmp_path / "m.json"
    outcome = jaxgd("ridge", path, "--target=price", "--lam=0", "--json", *flags)
    assert outcome.model["zipcode=98039"] == pytest.approx(theirs.params["C(zipcode)[T.98039]"])
    assert outcome.json["r2"] == pytest.approx(theirs.rsquared)
    frame.astype({"zipcode": float}).to_parquet(tmp_path / "new.parquet")
    found = predictions(jaxgd("predict", tmp_path / "m.json", tmp_path / "new.parquet"))
    assert_allclose(found.prediction, theirs.fittedvalues, rtol=1e-7)


@pytest.mark.parametrize("mark", [",", "   ", ";"])
def test_a_file_with_no_header_is_read_by_position_from_standard_input(
    jaxgd, saved, monkeypatch, mark
):
    rows = [(2104, 3), (1600, 3), (2400, 4), (1416, 2)]
    path = saved("".join(f"{a}{mark}{b}{mark}{2 * a - b}\n" for a, b in rows))
    with path.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        outcome = jaxgd("ridge", "-", "--target=3", "--lam=0", "--json")
    assert outcome.model == pytest.approx({"1": 2, "2": -1, "intercept": 0}, abs=1e-8)
    assert outcome.json["rows"] == 4


def test_a_number_that_may_be_a_name_or_a_position_needs_a_flag(jaxgd, saved):
    arguments = "ridge", saved("Ash,3,7\nElm,1,3\nOak,2,5\n"), "--target=3", "--lam=0", "--json"
    assert "--no-header" in jaxgd(*arguments).message
    assert jaxgd(*arguments, "--no-header").model == pytest.approx({"2": 2, "intercept": 1})


def test_ids_and_serial_dates_get_a_notice_and_the_fit_is_scored(jaxgd, saved):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"id": rng.permutation(999)[:30], "sold": 45_000 + rng.integers(99, size=30)}
    )
    frame = frame.assign(rooms=rng.integers(9, size=30), y=rng.normal(size=30))
    outcome = jaxgd("ridge", saved(frame.to_csv(index=False)), "--target=y")
    assert [line.split("'")[1] for line in outcome.err.splitlines()] == ["id", "sold"]
    assert outcome.out.count("R²") == 2
    assert "Held-out error" in outcome.out
