"""Devices, processes and threads."""
