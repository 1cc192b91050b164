"""Computes along a long axis, such as the data's rows, a tile at a time.

A tile's intermediates stay in the cache, and its entries can fill the slots. Only the order of the
sums changes: an operation is tiled along an axis whose entries it treats apart, or sums over. What
needs a finished sum waits for a later pass, which computes its tiles again.
"""
