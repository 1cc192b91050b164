"""Draws the README's plot: `python docs/figure.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jaxgd

X, y = load_diabetes(return_X_y=True)
problem = jaxgd.analytic.problems.ridge(X / X.std(0), y, intercept=True)
rates = np.geomspace(5e-3, 2, 1000)
runs = jaxgd.sweep(problem.cost, problem.start, *problem.data, learning_rate=rates)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
jaxgd.plot.rates(runs, problem, label="steps to converge", ax=left)
jaxgd.plot.comparison(jaxgd.compare(problem), ax=right)
left.set_title("1,000 learning rates in one sweep")
right.set_title("Tuned optimizers against the theory")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
