"""TurboQuant (arXiv:2504.19874) for transformers' KV cache and for vector search. Only these names are public."""

from .cache.cache import TurboQuantCache
from .enabling.enable import enable
from .profiles.profile import Profile
from .vectors.index import VectorIndex
from .vectors.quantizers import TurboQuantMSE, TurboQuantProd

__all__ = ["Profile", "TurboQuantCache", "TurboQuantMSE", "TurboQuantProd", "VectorIndex", "enable"]
