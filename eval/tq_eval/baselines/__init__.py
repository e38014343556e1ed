"""The methods the paper compares with, each a cache to pass to an unpatched model, and their base class."""

from .base import BaselineCache
from .eviction import PyramidKVCache, SnapKVCache
from .kivi import KIVICache
from .polarquant import PolarQuantCache

__all__ = ["BaselineCache", "KIVICache", "PolarQuantCache", "PyramidKVCache", "SnapKVCache"]
