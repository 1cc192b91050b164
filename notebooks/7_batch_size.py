# %% [markdown]
# # The best rate against the batch size
#
# On a quadratic, the mean cost of minibatch descent is known exactly. Here it lies over 200 seeds
# of each setting, on scikit-learn's diabetes data.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jaxgd

X, y = load_diabetes(return_X_y=True)
X, y = X / X.std(0), (y - y.mean()) / y.std()
cost, start = jaxgd.costs.least_squares, jaxgd.Linear.zeros(10)
exact = jaxgd.analytic.quadratic(cost, start, X, y)

rates, sizes = np.geomspace(0.002, 0.6, 24), np.array([1, 4, 16, 64])
over = {"batch_size": sizes, "seed": range(200)}
runs = jaxgd.sweep(cost, start, X, y, learning_rate=rates, over=over, steps=100, replace=True)
ax = jaxgd.plot.rates(runs, exact, by="batch_size")

# %% [markdown]
# Larger batches allow larger rates. The best rate stays well under the stability limit, because
# the noise floor rises long before a run diverges.

# %%
measured = [fit.settings["learning_rate"] for fit in runs.best_by("batch_size").values()]
fine = np.geomspace(0.002, 0.6, 400)
costs = exact.expected_cost(start, learning_rate=fine, batch_size=sizes[:, None], steps=100)
predicted = fine[costs.argmin(1)]
np.testing.assert_allclose(measured, predicted, rtol=0.3)

_, ax = plt.subplots(layout="constrained")
ax.loglog(sizes, exact.stability_limit(batch_size=sizes), "k--", label="stability limit")
ax.loglog(sizes, predicted, "k:", label="best rate, exact")
ax.loglog(sizes, measured, "o", label="best rate, measured")
ax.set(xlabel="batch size", ylabel="learning rate")
_ = ax.legend()
