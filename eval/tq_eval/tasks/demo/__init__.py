"""One answer with each cache."""
