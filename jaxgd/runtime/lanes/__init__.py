"""Lanes under way: their pools and batches, and the programs that run them."""
