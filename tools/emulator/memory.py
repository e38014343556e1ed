"""Global and shared memory, with checks of bounds, alignment and races.

Accesses are [threads, bytes] arrays of offsets. Threads are ordered only by the barriers that they have passed.
"""

import ctypes
from typing import NamedTuple

import numpy as np

WARP = 32
_SEVERAL = -1  # as the owner of a byte; nobody is 0


class Fault(Exception):
    """What would be a crash or a wrong result on a GPU."""


class Access(NamedTuple):
    program: int  # counted from 1
    threads: np.ndarray
    block_barriers: int
    warp_barriers: int  # a block's barrier counts as one too
    is_ordered: bool  # whether the program has waited for the others, through an atomic operation


def _offsets(addresses, size):
    if (addresses % size).any():
        raise Fault(f"an access of {size} bytes is misaligned")
    return addresses[:, None] + np.arange(size)


class _Owners:
    """For each byte, who has touched it since which barrier."""

    def __init__(self, size):
        self.owner, self.barriers = np.zeros(size, np.int32), np.zeros(size, np.int64)

    def clash(self, offsets, owners, barriers):
        earlier = self.owner[offsets]
        return (earlier != 0) & (earlier != owners) & (self.barriers[offsets] == barriers)

    def note(self, offsets, owners, barriers, *, keeps_earlier):
        earlier = self.clash(offsets, owners, barriers) if keeps_earlier else False
        self.owner[offsets], self.barriers[offsets] = owners, barriers
        if keeps_earlier:
            self.owner[offsets[earlier | (self.owner[offsets] != owners)]] = _SEVERAL


class _Races:
    """Among owners of one kind. A write that changes nothing races with nobody."""

    def __init__(self, size, owners_name):
        self.writers, self.readers, self.owners_name = _Owners(size), _Owners(size), owners_name

    def read(self, offsets, owners, barriers):
        if self.writers.clash(offsets, owners, barriers).any():
            raise Fault(f"two {self.owners_name} race: one reads what the other has written")
        self.readers.note(offsets, owners, barriers, keeps_earlier=True)

    def write(self, offsets, owners, barriers, changes):
        touched = self.writers.clash(offsets, owners, barriers) | self.readers.clash(offsets, owners, barriers)
        if (touched & changes).any():
            raise Fault(f"two {self.owners_name} race: one overwrites what the other has used")
        self.writers.note(offsets, owners, barriers, keeps_earlier=False)


def _warps(access):
    return access.threads[:, None] // WARP + 1


class _Buffer:
    def __init__(self, address, size):
        self.address = address
        self.bytes = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
        self.programs, self.warps = _Races(size, "programs"), _Races(size, "warps")

    def racers(self, access):
        yield self.warps, _warps(access), (access.program << 32) + access.block_barriers
        if not access.is_ordered:
            yield self.programs, access.program, 0


class GlobalMemory:
    """During one launch. `sizes` has the size of each allocation, by its address."""

    def __init__(self, sizes):
        self.sizes, self.buffers = sizes, {}

    def _find(self, addresses, size):
        first, stop = int(addresses.min()), int(addresses.max()) + size
        for address, held in self.sizes.items():
            if address <= first and stop <= address + held:
                if address not in self.buffers:
                    self.buffers[address] = _Buffer(address, held)
                return self.buffers[address], _offsets(addresses, size) - address
        raise Fault("an access is outside every tensor")

    def load(self, addresses, size, access):
        buffer, offsets = self._find(addresses, size)
        for races, owners, barriers in buffer.racers(access):
            races.read(offsets, owners, barriers)
        return buffer.bytes[offsets]

    def store(self, addresses, data, access):
        buffer, offsets = self._find(addresses, data.shape[1])
        for races, owners, barriers in buffer.racers(access):
            races.write(offsets, owners, barriers, buffer.bytes[offsets] != data)
        buffer.bytes[offsets] = data

    def add_atomically(self, address, amount):
        buffer, offsets = self._find(address, 4)
        before = buffer.bytes[offsets].view(np.uint32)
        buffer.bytes[offsets] = (before + np.uint32(amount)).view(np.uint8)
        return before[0, 0]


class SharedMemory:
    """One program's. It begins as NaN."""

    def __init__(self, size):
        self.bytes, self.is_awaited = np.full(size, 0xFF, np.uint8), np.zeros(size, bool)
        self.warps, self.threads = _Races(size, "warps"), _Races(size, "threads")

    def _find(self, addresses, size):
        offsets = _offsets(addresses & 0xFFFFFFFF, size)
        if offsets.max() >= len(self.bytes):
            raise Fault("an access is outside shared memory")
        if self.is_awaited[offsets].any():
            raise Fault("shared memory is used while an asynchronous copy fills it")
        return offsets

    def _racers(self, access):
        yield self.warps, _warps(access), access.block_barriers
        yield self.threads, access.threads[:, None] + 1, access.warp_barriers

    def load(self, addresses, size, access):
        offsets = self._find(addresses, size)
        for races, owners, barriers in self._racers(access):
            races.read(offsets, owners, barriers)
        return self.bytes[offsets]

    def store(self, addresses, data, access):
        offsets = self._find(addresses, data.shape[1])
        for races, owners, barriers in self._racers(access):
            races.write(offsets, owners, barriers, self.bytes[offsets] != data)
        self.bytes[offsets] = data

    def begin_copy(self, addresses, data, access):
        """Returns what completes the copy, given the barriers passed by then."""
        self.store(addresses, data, access)
        offsets = self._find(addresses, data.shape[1])
        self.is_awaited[offsets] = True

        def complete(later):
            self.is_awaited[offsets] = False
            self.store(addresses, data, later._replace(threads=access.threads))

        return complete
