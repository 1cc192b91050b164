"""From a jaxpr to a graph of a few kinds of operation."""
