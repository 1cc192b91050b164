# %% [markdown]
# # Ridge: the closed form, and descent landing on it
#
# Ridge regression minimises $\|y - Hw\|^2 + \lambda \|w\|^2$. Its gradient is
# $-2H^\top(y - Hw) + 2\lambda w$.
#
# 1. Set the gradient to zero: $H^\top H w + \lambda w = H^\top y$.
# 2. A matrix and a number cannot be added, so write $w = Iw$ with the identity matrix:
#    $(H^\top H + \lambda I)\, w = H^\top y$.
# 3. For $\lambda > 0$ every eigenvalue of that matrix is positive, so it has an inverse:
#
# $$\hat w = (H^\top H + \lambda I)^{-1} H^\top y$$
#
# The data are scikit-learn's copy of the diabetes study (Efron and others, 2004).

# %%
import functools

import numpy as np
from sklearn.datasets import load_diabetes

import jaxgd

diabetes = load_diabetes()
H = diabetes.data / diabetes.data.std(0)
y = diabetes.target - diabetes.target.mean()
(m, d), lam = H.shape, 10.0

by_hand = np.linalg.inv(H.T @ H + lam * np.eye(d)) @ H.T @ y
gradient = -2 * H.T @ (y - H @ by_hand) + 2 * lam * by_hand
np.testing.assert_allclose(gradient, 0, atol=1e-7)

model = jaxgd.linalg.ridge(H, y, lam)  # the same answer, with no inverse formed
np.testing.assert_allclose(model.coef, by_hand)
model

# %% [markdown]
# ## Descent lands on it
#
# `costs.least_squares` is that sum divided by $2m$, so the same $\lambda$ gives the same answer.

# %%
cost, start = functools.partial(jaxgd.costs.least_squares, lam=lam), jaxgd.Linear.zeros(d)
fit = jaxgd.minimize(cost, start, H, y, learning_rate=0.4)
np.testing.assert_allclose(fit.params.coef, by_hand, atol=1e-2)
ax = jaxgd.plot.cost(fit, jaxgd.analytic.quadratic(cost, start, H, y))

# %% [markdown]
# ## Choosing λ
#
# Exact leave-one-out takes one decomposition for all the rows and every $\lambda$.

# %%
ax = jaxgd.plot.ridge_cv(jaxgd.linalg.ridge_cv(H, y, np.geomspace(1e-2, 300, 60)))
