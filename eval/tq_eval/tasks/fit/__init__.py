"""How long a context fits in a given memory."""
