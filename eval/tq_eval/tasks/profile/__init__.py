"""Which bits for a model."""
