"""The jaxpr analysis that the kernels share."""
