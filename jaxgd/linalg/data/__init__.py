"""Checks the data, places them, and reads them in blocks."""
