"""Lays results out for a terminal or a file."""
