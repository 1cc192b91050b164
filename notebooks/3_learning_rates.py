# %% [markdown]
# # A thousand learning rates, against the theory
#
# Least squares on scikit-learn's copy of the diabetes study (Efron and others, 2004): 442 patients
# and ten standardised measurements. First, what should happen.

# %%
import numpy as np
from sklearn.datasets import load_diabetes

import jaxgd

X, y = load_diabetes(return_X_y=True)
problem = jaxgd.analytic.problems.ridge(X / X.std(0), y, intercept=True)
exact = problem.exact
exact

# %% [markdown]
# Then what does happen. Each lane runs until it has a verdict, and records its distance from the
# answer on the way.

# %%
rates = np.geomspace(0.02, 2, 1000)
runs = jaxgd.sweep(
    problem.cost, problem.start, *problem.data, learning_rate=rates, record={"error": problem.error}
)
runs

# %%
ax = jaxgd.plot.cost(runs, exact)

# %% [markdown]
# ## The limit
#
# Descent diverges above $2 / L$, where $L$ is the Hessian's largest eigenvalue, and nowhere else.

# %%
np.testing.assert_array_equal(runs.status == jaxgd.Status.DIVERGED, rates > exact.max_stable_rate)

# %% [markdown]
# ## The steps
#
# Below the limit the smallest eigenvalue $\mu$ sets the pace, so twice the rate takes half the
# steps, up to the best rate $2 / (L + \mu)$. The line is the prediction, made without running
# anything.

# %%
measured = runs.steps_to(1e-3)
predicted = exact.steps_to(problem.start, 1e-3, learning_rate=rates)
reached = np.isfinite(measured)
np.testing.assert_allclose(measured[reached], predicted[reached], rtol=0.01)

ax = jaxgd.plot.rates(runs, exact, outcome=measured, label="steps to an error of 0.001")
_ = ax.plot(rates[reached], predicted[reached], color="black", linewidth=0.8)

# %%
runs.best
