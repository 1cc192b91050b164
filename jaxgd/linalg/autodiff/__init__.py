"""Ridge under JAX's transformations."""
