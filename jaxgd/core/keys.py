"""Random keys as their bits, so that they can go to the host and into a checkpoint."""

from typing import Any

import jax

from jaxgd.core.pytrees import pytree, static


@pytree
class KeyBits:
    bits: Any
    impl: str = static()


def is_key(leaf: Any) -> bool:
    return jax.numpy.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def keys_as_bits(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if not is_key(leaf):
            return leaf
        return KeyBits(jax.random.key_data(leaf), str(jax.random.key_impl(leaf)))

    return jax.tree.map(convert, tree)


def bits_as_keys(tree: Any) -> Any:
    def is_bits(node: Any) -> bool:
        return isinstance(node, KeyBits)

    def convert(node: Any) -> Any:
        return jax.random.wrap_key_data(node.bits, impl=node.impl) if is_bits(node) else node

    return jax.tree.map(convert, tree, is_leaf=is_bits)
