"""Fused kernels for Hopper GPUs, written in Pallas's Mosaic GPU, and row tiles for CPUs."""
