"""The layers of a cache: packed ones that grow or have a fixed size, and exact ones."""
