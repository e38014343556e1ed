"""TurboQuant (arXiv:2504.19874) for transformers' KV cache and for vector search. Only these names are public."""

from .cache import TurboQuantCache
from .index import VectorIndex
from .quantizers import TurboQuantMSE, TurboQuantProd

__all__ = ["TurboQuantCache", "TurboQuantMSE", "TurboQuantProd", "VectorIndex"]
