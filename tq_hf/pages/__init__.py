"""A layer's pages and rows on the host: who holds them, how they change, and copies of them."""
