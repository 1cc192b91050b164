"""Correct digits on NIST's eleven certified linear problems: python -m benchmarks.nist_linear"""

import re
from fractions import Fraction

import numpy as np

from benchmarks.datasets import DATA
from jaxgd.linalg import ridge

NAMES = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NAMES += [f"Wampler{i}" for i in range(1, 6)]


def load(name):
    """X with any column of ones, y, and the certified coefficients."""
    header, table = (DATA / f"nist/linear/{name}.dat").read_text().rsplit("Data:", 1)
    certified = {int(i): float(value) for i, value in re.findall(r"B(\d+) +(-?\d\S+)", header)}
    table = np.loadtxt(table.splitlines()[1:])
    y, X = table[:, 0], table[:, 1:]
    X = X ** np.array([*certified]) if X.shape[1] == 1 else np.c_[np.ones(len(X)), X]
    return X, y, np.array([*certified.values()])


def exact_ridge(X, y, lam=0, intercept=False, weights=None):
    """The normal equations in rational arithmetic. Any intercept comes last."""
    rational = np.vectorize(Fraction, otypes=[object])
    X = np.asarray(X, float)
    d = X.shape[1]
    X = rational(np.c_[X, np.ones(len(X))] if intercept else X)
    weighted = X.T if weights is None else X.T * rational(np.asarray(weights, float))
    system = np.c_[weighted @ X, weighted @ rational(np.asarray(y, float))]
    system[range(d), range(d)] += Fraction(lam)
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1].astype(float)


def digits(coef, certified):
    """Of the worst coefficient. The certified values have 15."""
    return float(np.clip(-np.log10(np.abs((coef - certified) / certified).max() + 1e-99), 0, 15))


def main():
    import scipy.linalg
    from sklearn.linear_model import LinearRegression

    def scikit_learn(X, y):
        if (X[:, 0] != 1).any():
            return LinearRegression(fit_intercept=False).fit(X, y).coef_
        model = LinearRegression().fit(X[:, 1:], y)
        return np.r_[model.intercept_, model.coef_]

    solvers = {
        "ceiling": exact_ridge,
        "jaxgd": lambda X, y: ridge(X, y, 0).coef,
        "NumPy": lambda X, y: np.linalg.lstsq(X, y)[0],
        "SciPy": lambda X, y: scipy.linalg.lstsq(X, y, lapack_driver="gelsy")[0],
        "scikit-learn": scikit_learn,
    }
    print(f"{'':<10}" + "".join(f"{solver:>14}" for solver in solvers))
    for name in NAMES:
        X, y, certified = load(name)
        row = (digits(solve(X, y), certified) for solve in solvers.values())
        print(f"{name:<10}" + "".join(f"{value:>14.1f}" for value in row))


if __name__ == "__main__":
    main()
