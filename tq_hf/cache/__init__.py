"""`TurboQuantCache` and its layers."""
