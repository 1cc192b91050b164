"""The compiled loop, and the state of its lanes."""
