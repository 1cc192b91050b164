"""Turns functions into jaxprs, and reads facts off them."""
