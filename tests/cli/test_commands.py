import csv
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from jaxgd import Linear
from jaxgd.cli import design
from jaxgd.cli.commands import check, problems
from jaxgd.cli.reading import table
from jaxgd.cli.reading.sources import Request

TARGET = "median_house_value"
REAL = {
    "housing": (TARGET, 20_433),
    "kc_house_data": ("price", 21_613),
    "winequality-red": ("quality", 1_599),
    "breast_cancer": ("benign", 569),
}


def numbers(path, target):
    frame = pd.read_csv(path, sep=";" if "wine" in path.name else ",")
    frame = frame.select_dtypes("number").dropna()
    return frame.drop(columns=target), frame[target]


def named(estimator, X, scaler=None):
    """The model of a scikit-learn estimator, in the units of X."""
    coef, intercept = np.ravel(estimator.coef_), np.ravel(estimator.intercept_)[0]
    if scaler:
        coef = coef / scaler.scale_
        intercept -= coef @ scaler.mean_
    return dict(zip([*X, "intercept"], [*coef, intercept], strict=True))


def standardised(estimator, X, y):
    scaler = StandardScaler().fit(X)
    return named(estimator.fit(scaler.transform(X), y), X, scaler)


class Logistic:
    """By Newton's method."""

    def __init__(self, lam):
        self.lam = lam

    def fit(self, X, y):
        H, w = np.c_[X, np.ones(len(X))], np.zeros(X.shape[1] + 1)
        penalty = np.diag([self.lam] * X.shape[1] + [0])
        for _ in range(20):
            p = 1 / (1 + np.exp(-H @ w))
            w -= np.linalg.solve(H.T * p * (1 - p) @ H + penalty, H.T @ (p - y) + penalty @ w)
        self.coef_, self.intercept_ = w[:-1], w[-1]
        return self


@pytest.fixture
def raw(tmp_path):
    """Eight columns in wildly different units, and a target far from zero."""
    random = np.random.default_rng(0)
    Z = random.normal(size=(60, 8))
    frame = pd.DataFrame(Z * np.geomspace(1e-4, 1e5, 8) + np.arange(8)).add_prefix("x")
    frame["y"] = 1e7 + Z @ np.arange(1, 9) + 6 * random.normal(size=60)
    frame.to_csv(tmp_path / "raw.csv", index=False)
    return tmp_path / "raw.csv"


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxgd", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target" in done.stdout
    assert not re.search(r"\| +(jax|numpy|duckdb)$", done.stderr, re.MULTILINE)


def test_the_demo_needs_no_extra_and_its_limit_parts_the_verdicts(jaxgd, monkeypatch):
    for extra in "duckdb", "matplotlib", "pandas", "polars", "pyarrow", "sklearn":
        monkeypatch.setitem(sys.modules, extra, None)
    code, out, err = jaxgd("demo")
    below, above = out.split("Verdicts")[0].split("predicted limit")
    assert (code, err) == (0, "")
    assert set(re.findall("too slow|converged|diverged", below)) == {"too slow", "converged"}
    assert set(re.findall("too slow|converged|diverged", above)) == {"diverged"}
    found = np.array([line.split()[1:] for line in out.splitlines()[-4:]], float)
    np.testing.assert_allclose(found[:, 0], found[:, 1], atol=1e-3)
    np.testing.assert_allclose(found[:, 1], [2, -1, 3, 4], atol=0.06)
    assert "pip install" in jaxgd("ridge", "t.csv", "--target=y").message


@pytest.mark.parametrize("name", REAL)
def test_ridge_on_the_real_tables(jaxgd, data, name):
    path, (target, rows) = data / "real" / f"{name}.csv", REAL[name]
    outcome, (X, y) = jaxgd("ridge", path, "--target", target, "--json"), numbers(path, target)
    assert outcome.json["rows"] == rows
    # Ridge as least squares, on scaled columns: King County's IDs are too large for scikit-learn.
    scale, root = X.std().to_numpy(), np.sqrt(outcome.json["lam"])
    stacked = np.vstack([(X - X.mean()) / scale, np.diag(root / scale)])
    coef = np.linalg.lstsq(stacked, np.r_[y - y.mean(), 0 * scale])[0] / scale
    expected = dict(zip([*X, "intercept"], [*coef, y.mean() - X.mean() @ coef], strict=True))
    assert outcome.model == pytest.approx(expected, rel=1e-6)


def test_ridge_chooses_its_penalty_by_leave_one_out(jaxgd, raw):
    X, y = numbers(raw, "y")
    result = jaxgd("ridge", raw, "--target=y", "--standardize", "--json").json
    Z, y = StandardScaler().fit_transform(X), y.to_numpy()

    def held_out(lam):
        fits = (Ridge(lam).fit(np.delete(Z, i, 0), np.delete(y, i)) for i in range(len(y)))
        return np.mean([(fit.predict(Z)[i] - y[i]) ** 2 for i, fit in enumerate(fits)])

    low, chosen, high = (held_out(result["lam"] * factor) for factor in (0.7, 1, 1.4))
    assert low > chosen < high
    assert result["held_out_rmse"] ** 2 == pytest.approx(chosen)


def test_ridge_penalises_the_columns_as_given_unless_asked(jaxgd, raw):
    X, y = numbers(raw, "y")
    command = "ridge", raw, "--target=y", "--lam=5", "--json"
    as_given = Ridge(5, solver="svd").fit(X, y)
    assert jaxgd(*command).model == pytest.approx(named(as_given, X))
    assert jaxgd(*command).json["rmse"] == pytest.approx(np.std(as_given.predict(X) - y))
    assert jaxgd(*command, "--standardise").model == pytest.approx(standardised(Ridge(5), X, y))


def test_sweep_on_the_housing_table(jaxgd, data, tmp_path):
    path, sheet, picture = data / "real/housing.csv", tmp_path / "rates.csv", tmp_path / "rates.png"
    outcome = jaxgd(
        "sweep", path, "--target", TARGET, "--json", "--output", sheet, "--plot", picture
    )
    expected = standardised(Ridge(0), *numbers(path, TARGET))
    assert outcome.model == pytest.approx(expected, rel=1e-4)
    assert outcome.json["max_stable_rate"] == pytest.approx(0.511864)
    assert outcome.json["learning_rate"] == pytest.approx(0.502097)
    assert outcome.json["cost"] == pytest.approx(outcome.json["rmse"] ** 2 / 2)
    assert [run["status"] for run in outcome.json["runs"]].count("DIVERGED") == 33
    runs = pd.read_csv(sheet).groupby("status")["latitude"]
    assert runs.count()["DIVERGED"] == 0
    assert runs.mean()["CONVERGED"] == pytest.approx(expected["latitude"], rel=1e-4)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_fit_allows_for_the_correlated_columns_of_a_real_table(jaxgd, data, optimised):
    path = data / "real/breast_cancer.csv"
    outcome = jaxgd("fit", path, "--target=benign", "--json")
    expected = standardised(Ridge(0), *numbers(path, "benign"))
    assert outcome.json["steps"] > 100_000
    assert outcome.model == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_fit_lands_on_the_closed_form_in_the_files_units(jaxgd, raw, optimizer, tmp_path):
    flags = "--lam=5", "--optimizer", optimizer, "--plot", tmp_path / "cost.svg", "--json"
    outcome, expected = (
        jaxgd("fit", raw, "--target=y", *flags),
        standardised(Ridge(5), *numbers(raw, "y")),
    )
    assert outcome.model == pytest.approx(expected, rel=1e-4)
    assert outcome.json["closed_form"]["coef"]["x0"] == pytest.approx(expected["x0"], rel=1e-9)
    assert ("exact" in (tmp_path / "cost.svg").read_text()) == (optimizer == "sgd")


def test_a_run_that_fails_says_what_to_change(jaxgd, raw):
    Z = StandardScaler().fit_transform(numbers(raw, "y")[0])
    limit = 2 / np.linalg.eigvalsh(Z.T @ Z / len(Z))[-1]
    message = jaxgd("fit", raw, "--target=y", "--lam=0", "--learning-rate=5").message
    assert re.search(f"diverged.*--learning-rate.*{limit:.6g}", message)
    assert jaxgd("fit", raw, "--target=y", "--lam=0", f"--learning-rate={0.9 * limit}").code == 0
    slow = "fit", raw, "--target=y", "--max-steps=100", "--rate=0.01"
    assert re.search("--max-steps.*--optimizer lbfgs", jaxgd(*slow).message)
    assert jaxgd(*slow, "--optimizer=lbfgs").code == jaxgd(*slow, "--max-steps=9999").code == 0


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_constant_column_converges(jaxgd, raw, loss):
    frame = pd.read_csv(raw)[["x0", "x1", "y"]]
    frame["y"] = (frame.y > 1e7) * 1 if loss == "logistic" else frame.y
    peer = Logistic(0) if loss == "logistic" else Ridge(0)
    expected = standardised(peer, frame[["x0", "x1"]], frame.y.to_numpy())
    frame.assign(same=7.0).to_csv(raw, index=False)
    outcome = jaxgd("fit", raw, "--target=y", "--lam=0", "--loss", loss, "--json")
    assert outcome.model == pytest.approx(expected | {"same": 0}, rel=1e-4)


def test_logistic_on_labels_in_words_or_numbers(jaxgd, raw, tune):
    X, y = numbers(raw, "y")
    high = y > y.median()
    expected = standardised(Logistic(2), X, high)
    command = "fit", raw, "--target=y", "--loss=logistic", "--lam=2", "--json"
    assert "two different values" in jaxgd(*command).message
    for labels in ("no", "yes"), ("-1", "1"):
        X.assign(y=np.where(high, *labels[::-1])).to_csv(raw, index=False)
        outcome = jaxgd(*command)
        assert outcome.model == pytest.approx(expected, rel=1e-4)
        assert tuple(outcome.json["classes"]) == labels

    tune(logistic_cells=100)
    assert "limited to 100 cells" in jaxgd(*command).message
    X.assign(y=["maybe", *np.where(high, "yes", "no")[1:]]).to_csv(raw, index=False)
    assert "'maybe' on line 2" in jaxgd(*command).message


def test_a_logistic_sweep_converges_only_below_its_limit(jaxgd, raw):
    X, y = numbers(raw, "y")
    X.assign(y=y > y.median()).to_csv(raw, index=False)
    flags = "--loss=logistic", "--lam=2", "--rates=1:50:8", "--json"
    result = jaxgd("sweep", raw, "--target=y", *flags).json
    verdicts = {run["learning_rate"]: run["status"] == "CONVERGED" for run in result["runs"]}
    assert list(verdicts) == pytest.approx(np.geomspace(1, 50, 8))
    assert verdicts == {rate: rate < result["max_stable_rate"] for rate in verdicts}
    assert 0 < sum(verdicts.values()) < 8


def test_a_table_too_large_to_hold_gives_the_same_models(jaxgd, raw, monkeypatch, tune):
    tune(block_cells=130, held_cells=100)
    monkeypatch.delattr(design.Table, "whole")
    X, y = numbers(raw, "y")
    chosen = jaxgd("ridge", raw, "--target=y", "--standardize", "--json")
    assert chosen.json["chosen_by"] == "10-fold cross-validation"
    assert chosen.model == pytest.approx(standardised(Ridge(chosen.json["lam"]), X, y))

    with table.read(Request(raw, "y")) as rows:
        problem = problems.least_squares(design.table_of(rows, True), 5.0)
    Z, target, w = StandardScaler().fit_transform(X), (y - y.mean()) / np.std(y), np.arange(8.0)
    cost = (np.sum((Z @ w + 1 - target) ** 2) + 5 * w @ w) / (2 * len(y))
    assert problem.cost(Linear(w, 1.0), problem.X, problem.y) == pytest.approx(cost, rel=1e-5)


def test_names_stay_text(jaxgd, saved, tmp_path):
    names = ["=1+1", "a'); DROP TABLE cells; --", r"$\frac$ <b>", "\x1b[2Jred", "_x"]
    X = np.random.default_rng(0).normal(size=(9, 5))
    path = saved(pd.DataFrame(X, columns=names).assign(**{"$y^$": X @ range(5)}).to_csv())
    sheet, picture = tmp_path / "model.csv", tmp_path / "path.svg"
    command = "ridge", path, "--target=$y^$", "--lam=0"
    code, out, _ = jaxgd(*command, "--output", sheet, "--plot", picture)
    assert code == 0
    assert r"\x1b[2Jred" in out
    _, *rows = csv.reader(sheet.read_text().splitlines())
    assert [row[0] for row in rows] == ["'=1+1", *names[1:], "(intercept)"]
    assert [float(row[1]) for row in rows] == pytest.approx([0, 1, 2, 3, 4, 0])
    assert "<b>" not in picture.read_text()
    jaxgd(*command, "--output", tmp_path / "model.json")
    assert list(json.loads((tmp_path / "model.json").read_text())["coef"]) == names


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--output", "{file}"], "overwrite"),
        (["--output", "{folder}/absent/a.csv"], "does not exist"),
        (["--plot", "{folder}/a.doc"], ".png"),
        (["--lam=-1"], "zero or more"),
        (["--lam=nan"], "zero or more"),
        (["--rates=0,1"], "positive"),
        (["--rates=1:2:999999"], "2 to 10,000"),
        (["--steps=5", "--max-steps=5"], "not allowed"),
        (["--encoding=klingon"], "no text encoding"),
    ],
)
def test_bad_flags_are_refused_and_nothing_is_lost(jaxgd, raw, flags, words):
    before, flags = raw.read_bytes(), (f.format(file=raw, folder=raw.parent) for f in flags)
    assert words in jaxgd("sweep", raw, "--target=y", *flags).message
    assert raw.read_bytes() == before


@pytest.mark.slow
def test_the_check_passes(jaxgd):
    outcome = jaxgd("check")
    assert outcome.code == 0, outcome
    assert outcome.out.count(" ok\n") >= 3


def test_the_check_fails_on_a_wrong_answer(jaxgd, monkeypatch):
    case = check.Case("a sum", "loop", lambda fast: (np.ones(2) + fast / 100, "loop"))
    monkeypatch.setattr(check, "_cases", lambda _: [case])
    outcome = jaxgd("check")
    assert (outcome.code, "WRONG" in outcome.out, "failed for a sum" in outcome.err) == (
        1,
        True,
        True,
    )
