"""Who a model is. Whatever is kept for one model asks here before it serves another.

`state` tells whether a model in memory still makes the same keys, and `record` is what a file remembers of its model.
"""
