"""Compiled gradient descent, learning-rate sweeps and closed-form ridge regression on JAX."""
