"""From a user's call to a checked task."""
