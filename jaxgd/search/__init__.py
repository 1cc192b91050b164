"""Decides which settings to try next."""
