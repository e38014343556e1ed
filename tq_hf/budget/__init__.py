"""`memory=`: what a call will need, what is free, and the most accurate cache that fits."""
