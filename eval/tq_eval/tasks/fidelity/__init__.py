"""KL from the full cache on a text."""
