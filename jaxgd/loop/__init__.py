"""The one loop: its state, its steps and its checks."""
