"""Swaps a part of a task for a faster one with the same answer."""
