"""Decides whether a point is a local minimum."""
