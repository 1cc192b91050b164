"""Saves a run as it goes, so that the same call can take it up again."""
