"""Cutting a cache into pieces, and filling one from them."""

from ..cache import storing
from ..cache.cache import TurboQuantCache
from ..files import pieces
from ..files.pieces import Piece


def can_go_back(cache: TurboQuantCache) -> bool:
    """Whether the cache can resume from any of its pages. One that cannot needs resume points."""
    return all(layer.keeps_history and not layer.is_recurrent for layer in cache._every_layer())


def cut(cache: TurboQuantCache, count: int) -> tuple[list[Piece], Piece, Piece]:
    """The first so many pages, the rest, and the rest without its tokens. ValueError if it could not be saved."""
    layers = cache._every_layer()
    snapshots = storing.snapshots_of(cache._spec, layers, refits=False)
    paged = [index for index in snapshots if layers[index].keeps_history]
    by_layer = {}
    for index in paged:
        by_layer[index], snapshots[index] = snapshots[index].split(count)
    pages = [pieces.page_piece({index: by_layer[index][page] for index in paged}) for page in range(count)]
    emptied = {index: snapshots[index].without_tokens() for index in paged}
    return pages, pieces.rest_piece(snapshots, paged=paged), pieces.rest_piece(emptied, paged=paged)


def fill(cache: TurboQuantCache, pages: list[Piece], rest: Piece) -> bool:
    """Whether the empty cache now has these pieces' tokens. A file's fields may contradict each other."""
    try:
        storing.restore(pieces.joined(pages, rest, cache._spec.layers, cache._codebooks), cache._every_layer())
    except ValueError:
        cache.reset()
        return False
    return True
