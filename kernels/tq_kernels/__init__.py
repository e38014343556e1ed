"""The packed format, with encode, decode and fused attention in torch, Triton and Numba. Not a public API."""
