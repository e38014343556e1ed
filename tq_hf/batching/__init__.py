"""transformers' continuous batching on packed pages. No other folder uses that engine's private parts."""
