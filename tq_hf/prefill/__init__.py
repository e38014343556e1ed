"""Reading a long prompt in chunks, since one forward over all of it needs more memory than its cache does."""
