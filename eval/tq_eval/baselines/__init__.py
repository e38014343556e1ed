"""The methods the paper compares with, each a cache to pass to an unpatched model."""

from .eviction import PyramidKVCache, SnapKVCache
from .kivi import KIVICache
from .polarquant import PolarQuantCache

__all__ = ["KIVICache", "PolarQuantCache", "PyramidKVCache", "SnapKVCache"]
