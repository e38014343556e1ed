"""The GPU back end. A step is four launches: append, fold, attend and finish. A fifth packs when tokens are due.

Lengths are read on the device, so every argument of a launch stays the same while a store's tensors do.
"""
