"""The way from a model's attention call to the kernels."""
