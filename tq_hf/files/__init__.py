"""Versioned safetensors files: written atomically, and checked before a kernel reads anything from them."""
