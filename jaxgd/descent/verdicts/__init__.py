"""Decides how a run has ended, and says why."""
