"""The one host driver."""
