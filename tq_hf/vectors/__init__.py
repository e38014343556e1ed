"""TurboQuant for plain vectors: the paper's quantizers, and the search index."""
