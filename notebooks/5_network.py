# %% [markdown]
# # A small network: seeds, sharpness, and which rates train
#
# One hidden layer learns a wiggly curve. There is no exact answer here, but the theory of the
# quadratic still says what to expect.

# %%
import jax
import jax.numpy as jnp
import numpy as np

import jaxgd

x = np.linspace(-1, 1, 32)[:, None]
y = 5 * np.sin(6 * x[:, 0])


def init(key, width=24):
    hidden, bias, out = jax.random.normal(key, (3, width))
    return {"hidden": hidden[None], "bias": bias / 2, "out": out / width}


def cost(params, x, y):
    prediction = jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["out"]
    return jnp.mean((prediction - y) ** 2) / 2


# %% [markdown]
# ## The study over seeds
#
# One run can be lucky. `summary` ranks each setting by its mean over the seeds, and one that fails
# on any seed ranks below those that do not.

# %%
study = jaxgd.sweep(
    cost,
    init,
    x,
    y,
    learning_rate=np.geomspace(0.001, 1, 16),
    over={"momentum": [0.0, 0.5, 0.8, 0.9, 0.95], "seed": range(3)},
    steps=1000,
)
study.summary().head()

# %% [markdown]
# ## Which rates train
#
# Momentum lets a small rate go further, and the best settings lie close to those that diverge.

# %%
ax = jaxgd.plot.grid(study)

# %% [markdown]
# ## Sharpness rises to 2 / rate
#
# On a quadratic, descent is stable only while the Hessian's top eigenvalue is under $2/\alpha$. A
# network grows sharper as it trains, until it meets that bound. Then it stays there, and goes on
# learning.

# %%
rates = np.array([0.1, 0.12, 0.14])
runs = jaxgd.sweep(
    cost,
    init,
    x,
    y,
    learning_rate=rates,
    steps=6000,
    record={"sharpness": lambda params: jaxgd.analytic.sharpness(cost, params, x, y)},
    history=range(0, 6001, 50),
)
sharpness = runs.history["sharpness"]
assert (sharpness[:, 0] < 0.7 * 2 / rates).all()
np.testing.assert_allclose(np.median(sharpness[:, -20:], axis=1), 2 / rates, rtol=0.05)

ax = jaxgd.plot.cost(runs, metric="sharpness")
_ = ax.hlines(2 / rates, 0, 6000, color="black", linestyle=":")
