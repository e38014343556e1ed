"""The vector index's recall."""
