"""Immutable dataclasses that JAX can see into."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure, so that a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, static))
def pytree[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False))
