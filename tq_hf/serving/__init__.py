"""Turning compression on for a whole model: `generate`, pipelines, continuous batching and the server."""
