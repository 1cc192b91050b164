# %% [markdown]
# # Early stopping beside the ridge path
#
# Along an eigenvector of $X^\top X / m$ with eigenvalue $h$, ridge keeps the share
# $h / (h + \lambda/m)$ of the least-squares answer. Gradient flow with no penalty, stopped at time
# $t$, keeps $1 - e^{-ht}$. The two are close when $\lambda = m / t$: stopping early is a penalty.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jaxgd

diabetes = load_diabetes()
X, y = diabetes.data / diabetes.data.std(0), diabetes.target - diabetes.target.mean()
m, start, time = 40, jaxgd.Linear.zeros(10), np.geomspace(0.01, 1e4, 80)

exact = jaxgd.analytic.quadratic(jaxgd.costs.least_squares, start, X[:m], y[:m])
stopped, path = exact.flow(start, time=time), jaxgd.linalg.ridge_path(X[:m], y[:m], m / time)

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
jaxgd.plot.ridge_path(path, names=diabetes.feature_names, ax=left).set_title("ridge")
right.semilogx(time, stopped.coef, color="black", linewidth=0.8)
_ = right.set(xlabel="time", xlim=(time[-1], time[0]), title="gradient flow, stopped early")

# %% [markdown]
# On the other rows, their lowest errors are within 5% of each other.

# %%
errors = [np.mean((own.coef @ X[m:].T - y[m:]) ** 2, axis=1) for own in (stopped, path)]
np.testing.assert_allclose(errors[0].min(), errors[1].min(), rtol=0.05)

_, ax = plt.subplots(layout="constrained")
ax.semilogx(time, errors[0], label="gradient flow at time t")
ax.semilogx(time, errors[1], "--", label="ridge at λ = m / t")
ax.set(xlabel="t", ylabel="held-out mean squared error")
_ = ax.legend()
