"""`TurboQuantCache`: its spec, its description, and storing it."""
