"""The quantizers' errors."""
