"""What to store: recipes, the codecs they choose, and those codecs' levels and rotations."""
