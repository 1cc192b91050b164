"""The public calls. They check the options once, and plan the lanes."""
