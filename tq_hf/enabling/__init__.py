"""`enable`, the hooks that it sets, and what it knows of each running `generate` call."""
