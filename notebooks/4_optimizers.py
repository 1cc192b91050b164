# %% [markdown]
# # Optimizers against their theoretical rates
#
# On a quadratic with condition number $\kappa$, each step at best multiplies the distance to the
# minimum by a fixed factor:
#
# | Method | Factor |
# |---|---|
# | Plain descent | $(\kappa - 1) / (\kappa + 1)$ |
# | Heavy ball | $(\sqrt\kappa - 1) / (\sqrt\kappa + 1)$ |
# | Nesterov | $1 - 2 / \sqrt{3\kappa + 1}$ |
#
# `compare` tunes each optimizer by sweeps alone, and then sets the theory beside what it found.
# The first grid here stops at rate 1, far below heavy ball's best, so it has to be widened.

# %%
import numpy as np
import optax

import jaxgd

problem = jaxgd.analytic.problems.spectrum(np.geomspace(1e-3, 1, 50))
optimizers = ["descent", "heavy_ball", "nesterov", optax.adam]
result = jaxgd.compare(problem, optimizers, learning_rate=np.geomspace(1e-3, 1, 13))
result

# %%
for method in ("descent", "heavy_ball", "nesterov"):
    found = result[method]
    np.testing.assert_allclose(found.contraction, found.best_contraction, rtol=0.01)

ax = jaxgd.plot.comparison(result)

# %% [markdown]
# ## Why the textbook's settings do not win
#
# They give the smallest factor in the long run. But they damp the slowest and the fastest
# direction critically, where the error falls as $t\rho^t$ and not as $\rho^t$. Over a few hundred
# steps, a little more momentum does better.

# %%
exact = problem.exact
textbook, tuned = exact.best_settings("heavy_ball"), result["heavy_ball"].settings
for name, settings in {"textbook": textbook, "tuned": tuned}.items():
    steps, factor = exact.steps_to(problem.start, 1e-4, **settings), exact.contraction(**settings)
    print(f"{name}: momentum {settings['momentum']:.4f}, factor {factor:.4f}, {steps:.0f} steps")
