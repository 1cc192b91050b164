"""Held-out errors, by folds and by leave-one-out."""
