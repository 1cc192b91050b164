"""Columns with a value for each lane, of which `Fit` and `Sweep` are views."""
