"""Tracing, side-effect checks, the CPU and CUDA backends, and the cache."""
