"""The most accurate cache that fits, in a number of bytes or in what the model's devices have free."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from transformers import DynamicCache

from ..cache.spec import CacheSpec
from ..host.running import read_zeros
from ..spec.shapes import shape_of_exact
from ..spec.sizes import cache_bytes
from .free import free_bytes
from .needs import Demand, Needs
from .working import Forward, activation_bytes, working_bytes

_BITS = [quarters / 4 for quarters in range(32, 7, -1)]  # from the most to the fewest
_USABLE_SHARE = 0.95  # of what is free. Other programs take memory too
_COMPILER_BYTES = 300 << 20  # that the host takes when the kernels first compile


class Allotment(NamedTuple):
    spec: CacheSpec
    spare_bytes: int  # for caches that the call's arguments did not show


class _Room(NamedTuple):
    """Memory that some of the layers share."""

    nbytes: int
    layers: Sequence[int]
    device: torch.device | None = None  # if the call must also work there


class Budget:
    """Chooses the specs of caches, for one state of the model's config and dtypes.

    spec_with: makes a spec from the options that differ from the user's
    """

    def __init__(self, model: Any, spec_with: Callable[..., CacheSpec]) -> None:
        self.model, self.spec_with, self.exact = model, spec_with, spec_with().uncompressed()
        read_zeros(model, cache := DynamicCache(config=model.config))
        self.shapes = list(map(shape_of_exact, cache.layers))
        self.devices = [_device_of(layer, model.device) for layer in cache.layers]
        self._specs: dict[float, CacheSpec | None] = {}  # by bits

    @functools.cached_property
    def _token_bytes(self) -> int:
        return activation_bytes(self.model)

    def allot(self, memory: int | Literal["auto"], needs: Needs, forward: Forward, *, host_bytes: int = 0) -> Allotment:
        """host_bytes: what kept prefixes may yet take of the free memory."""
        rooms = self._free_rooms(host_bytes) if memory == "auto" else [_Room(memory, range(len(self.shapes)))]

        def spare(spec: CacheSpec) -> int:
            return min(room.nbytes - self._needed(spec, needs, forward, room) for room in rooms)

        def fits_or_is_impossible(bits: float) -> bool:
            spec = self._spec(bits)
            return spec is None or spare(spec) >= 0

        if spare(self.exact) >= 0:
            return Allotment(self.exact, spare(self.exact))
        place = bisect.bisect_left(_BITS, True, key=fits_or_is_impossible)
        if place < len(_BITS) and (spec := self._spec(_BITS[place])) is not None:
            return Allotment(spec, spare(spec))
        narrowest = next(filter(None, map(self._spec, reversed(_BITS))), self.exact)
        smallest = max(self.exact, narrowest, key=spare)
        room = min(rooms, key=lambda room: room.nbytes - self._needed(smallest, needs, forward, room))
        raise ValueError(_refusal(room, needs, self._needed(smallest, needs, forward, room)))

    def _free_rooms(self, host_bytes: int) -> list[_Room]:
        rooms = []
        for device in dict.fromkeys(self.devices):
            usable = int(_USABLE_SHARE * free_bytes(device)) - host_bytes - _COMPILER_BYTES * (device.type == "cpu")
            layers = [index for index, place in enumerate(self.devices) if place == device]
            rooms.append(_Room(max(0, usable), layers, device))
        return rooms

    def _needed(self, spec: CacheSpec, needs: Needs, forward: Forward, room: _Room) -> int:
        held = needs.foreign_bytes + sum(self.held_bytes(spec, demand, room.layers) for demand in needs.caches)
        if room.device is None:
            return held
        is_on_cpu, config = room.device.type == "cpu", self.model.config
        work = working_bytes(config, spec, self.shapes, forward, token_bytes=self._token_bytes, is_on_cpu=is_on_cpu)
        return held + needs.output_bytes + work

    def held_bytes(self, spec: CacheSpec, demand: Demand, indices: Sequence[int] | None = None) -> int:
        """The most that such a cache holds between forwards, in these layers or in all."""
        layers = [layer for layer in spec.layers[: demand.layers] if indices is None or layer.index in indices]
        if demand.drafts:
            layers = [dataclasses.replace(layer, sliding_size=None) for layer in layers]
        shapes = [self.shapes[layer.index] for layer in layers]
        shapes = [shape._replace(state_bytes=shape.state_bytes * (1 + demand.drafts)) for shape in shapes]
        held = cache_bytes(layers, shapes, tokens=demand.tokens, rows=demand.rows, at_peak=True)
        image_layers = [layer for layer in layers if layer.index in spec.image_layers]
        if demand.image_tokens and image_layers:  # text does not reach them, and they have the other layers' heads
            shapes = [max(self.shapes, key=lambda shape: shape.token_bytes)] * len(image_layers)
            held += cache_bytes(image_layers, shapes, tokens=demand.image_tokens, rows=demand.rows, at_peak=True)
        return held

    def _spec(self, bits: float) -> CacheSpec | None:
        """The spec at so many bits, or None if the heads are too small for them."""
        if bits not in self._specs:
            spec: CacheSpec | None
            try:
                spec = self.spec_with(bits=bits)
                cache_bytes(spec.layers, self.shapes, tokens=1, rows=1)
            except ValueError:
                spec = None
            self._specs[bits] = spec
        return self._specs[bits]


def _device_of(layer: Any, default: torch.device) -> torch.device:
    keys = getattr(layer, "keys", None)
    return default if keys is None else keys.device


def _refusal(room: _Room, needs: Needs, needed: int) -> str:
    main, has_others = needs.caches[0], len(needs.caches) > 1 or needs.foreign_bytes
    call = f"a batch of {main.rows} with up to {main.tokens:,} tokens each"
    call += ", with the call's other caches," if has_others else ""
    if room.device is None:
        limit, cure = f"memory is {room.nbytes:,} bytes", "Give that much"
    else:
        limit, cure = f'memory="auto" finds {room.nbytes:,} bytes to use on {room.device}', "Free some"
    return f"{limit}, but {call} would need at least {needed:,}. {cure}, or ask for fewer rows or tokens."
