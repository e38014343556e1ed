"""The CUDA back end. A step is at most four launches: append, attend (one for each tier), finish and pack.

Lengths are read on the device, so every argument of a launch stays the same while a store's tensors do.
"""
