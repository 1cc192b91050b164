# %% [markdown]
# # A small transformer: width × learning rate × seed
#
# A character model with dropout trains on windows of Python's own reference manual, which ships
# with Python. Every lane sees the same windows, and each batch is made once.

# %%
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

SYMBOLS, CONTEXT = 128, 16


def init(key, width):
    shapes = {"token": (SYMBOLS, width), "place": (CONTEXT, width), "qkv": (width, 3 * width)}
    shapes |= {"mix": (width, width), "up": (width, 2 * width), "down": (2 * width, width)}
    keys = jax.random.split(key, len(shapes))
    params = {
        name: jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys, strict=True)
    }
    return optax.tree.scale(width**-0.5 / 2, params) | {"out": jnp.zeros((width, SYMBOLS))}


def transformer(params, tokens, key=None):
    def dropout(x, layer):
        if key is None:
            return x
        return x * jax.random.bernoulli(jax.random.fold_in(key, layer), 0.9, x.shape) / 0.9

    h = params["token"][tokens] + params["place"]
    heads = (jax.nn.standardize(h) @ params["qkv"]).reshape(*tokens.shape, 6, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
    h += dropout(attended.reshape(h.shape) @ params["mix"], 0)
    h += dropout(jax.nn.gelu(jax.nn.standardize(h) @ params["up"]) @ params["down"], 1)
    return jax.nn.standardize(h) @ params["out"]


# %% [markdown]
# ## The study
#
# `windows` is a function of the step, so a run with `checkpoint=` would resume exactly. The cost
# gets a fresh `key` at each step, and the score has none, which turns dropout off.

# %%
text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), "u1")
train, held_out = np.split(np.int32(text), [len(text) * 9 // 10])


def windows(step, text=train, size=16):
    firsts = np.random.default_rng(step).integers(len(text) - CONTEXT, size=(size, 1))
    return text[firsts + np.arange(CONTEXT)], text[firsts + np.arange(CONTEXT) + 1]


def loss(params, tokens, following, key):
    logits = transformer(params, tokens, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, following).mean()


def show(report):
    print(f"step {report.step}: {len(report.lanes)} lanes, lowest loss {min(report.cost):.2f}")


over = {"width": [16, 32], "learning_rate": np.geomspace(1e-3, 0.3, 5), "seed": range(2)}
runs = jaxgd.sweep(
    loss, init, jaxgd.stream(windows), over=over, optimizer=optax.adamw, steps=300,
    score=lambda params: loss(params, *windows(0, held_out, 256), key=None),
    history=range(0, 301, 100), callback=show,
)  # fmt: skip
runs.summary().head()

# %% [markdown]
# The best model beats the characters' own frequencies, and its rate lies inside the grid.

# %%
shares = np.bincount(train) / len(train)
assert runs.best.score < -np.sum(shares * np.log(shares + 1e-12)) - 0.5
assert "learning_rate" not in runs.best.edges
ax = jaxgd.plot.rates(runs, by="width")
