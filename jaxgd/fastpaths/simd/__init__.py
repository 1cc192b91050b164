"""Compiles a jaxpr to SIMD code for a CPU, with a lane or a row in each slot of a vector."""
