"""Reads a table from a user's file."""
