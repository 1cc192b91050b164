"""Runs the loop: from the host, on devices, or under a transformation."""
