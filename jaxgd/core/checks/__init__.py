"""Checks what users pass, and refuses what would lose its meaning."""
