"""The CPU back end: vectorized Numba kernels on as many threads as torch uses, compiled once and cached on disk."""
