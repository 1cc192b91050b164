"""Fused kernels for Hopper GPUs, written in Pallas's Mosaic GPU."""
