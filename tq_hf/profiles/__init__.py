"""Bits by head: measuring how much each head's error matters, and spending a ceiling accordingly."""
