# %% [markdown]
# # The line: from loss to cost to the update rule
#
# We fit $h(x) = \theta_0 + \theta_1 x$ to three points. The *loss* of one point is its squared
# error, and the *cost* of $m$ points is half their mean loss:
#
# $$J(\theta) = \frac{1}{2m} \sum_i \big(h(x_i) - y_i\big)^2$$

# %%
import jax
import jax.numpy as jnp
import numpy as np

import jaxgd

x, y = np.array([1.0, 2, 3]), np.array([1.0, 2, 2])
start = np.zeros(2)


def loss(theta, x, y):
    return (theta[0] + theta[1] * x - y) ** 2


def cost(theta, x, y):
    return jnp.mean(loss(theta, x, y)) / 2


# %% [markdown]
# ## The gradient, by hand and by autodiff
#
# The chain rule gives both derivatives, and the half cancels the two:
#
# $$\frac{\partial J}{\partial \theta_0} = \frac{1}{m} \sum_i \big(h(x_i) - y_i\big) \qquad
# \frac{\partial J}{\partial \theta_1} = \frac{1}{m} \sum_i \big(h(x_i) - y_i\big)\, x_i$$


# %%
def by_hand(theta):
    error = theta[0] + theta[1] * x - y
    return np.array([error.mean(), (error * x).mean()])


np.testing.assert_allclose(jax.grad(cost)(start, x, y), by_hand(start), rtol=1e-6)
by_hand(start)

# %% [markdown]
# ## The update rule
#
# A step is $\theta \leftarrow \theta - \alpha \nabla J$. Both derivatives are taken before either
# parameter moves. Here are a hundred steps by hand, beside jaxgd's at three learning rates.

# %%
theta = start
for _ in range(100):
    theta = theta - 0.3 * by_hand(theta)

keep = {"params": lambda theta: theta}
runs = jaxgd.sweep(cost, start, x, y, learning_rate=[0.01, 0.3, 0.37], steps=100, record=keep)
np.testing.assert_allclose(runs[1].params, theta, rtol=1e-5)
runs

# %% [markdown]
# ## Too small, right, and too large
#
# This cost is quadratic, so jaxgd knows the minimum and the largest stable rate without a step.

# %%
exact = jaxgd.analytic.quadratic(cost, start, x, y)
exact

# %% [markdown]
# At 0.01 descent crawls along the valley, at 0.3 it nearly arrives, and at 0.37, just above the
# limit, each step overshoots by more than the last.

# %%
ax = jaxgd.plot.cost(runs, exact)

# %%
ax = jaxgd.plot.paths(cost, runs, x, y)

# %% [markdown]
# The rate is fixed, yet the steps shrink near the minimum, because the gradient does. With no
# `steps`, `minimize` goes on until further steps would change very little in total.

# %%
fit = jaxgd.minimize(cost, start, x, y, learning_rate=0.01)
np.testing.assert_allclose(fit.params, [2 / 3, 1 / 2], rtol=1e-3)
fit
