"""Public data sets, read in place. They are not part of the project."""

import csv
import os
from pathlib import Path

import numpy as np

DATA = Path(os.environ.get("JAXGD_DATA", Path(__file__).parents[2] / "shared" / "data"))


def standardise(X):
    return (X - X.mean(0)) / X.std(0)


def housing():
    """California housing (Pace and Barry, 1997): the complete rows' eight features, and prices."""
    table = np.genfromtxt(DATA / "real/housing.csv", delimiter=",", skip_header=1, usecols=range(9))
    table = table[~np.isnan(table).any(1)]
    return table[:, :8], table[:, 8]


def breast_cancer():
    """Breast Cancer Wisconsin (Wolberg and others, 1993): thirty features, and 0/1 labels."""
    table = np.loadtxt(DATA / "real/breast_cancer.csv", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1]


def king_county(*columns):
    """House sales in King County, 2014 to 2015: these columns, and the prices."""
    with (DATA / "real/kc_house_data.csv").open(newline="") as file:
        rows = [[row[name] for name in (*columns, "price")] for row in csv.DictReader(file)]
    table = np.array(rows, float)
    return table[:, :-1], table[:, -1]
