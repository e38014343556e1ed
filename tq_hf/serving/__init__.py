"""Serving many requests at once: the batching engine, and `tq-serve`."""
