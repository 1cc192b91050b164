"""The one step, the one loop, the verdicts, and `minimize`."""
