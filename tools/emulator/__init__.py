"""Executes the PTX that the mock driver is asked to launch. It knows only the instructions that our kernels use."""
