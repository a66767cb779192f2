"""A thread block's shared memory, which finds races whichever thread runs first.

An epoch is the time between two barriers. Two threads race if they reach one byte in one epoch, and
either writes it. The kernels write each byte once, so a second write counts as a race too.
"""

import numpy as np

from tests.ptx.emulator.faults import require
from tests.ptx.emulator.registers import SHARED_BASE, WARP

_NEVER = 0  # in place of an epoch
_BANKS = 32  # of 4 bytes


class SharedMemory:
    def __init__(self, size):
        self.bytes = np.zeros(SHARED_BASE + size, np.uint8)
        self.written_in = np.full(len(self.bytes), _NEVER)
        self.epoch = 1

    def load(self, threads, addresses, size):
        """A row of `size` bytes for each thread."""
        where = self._bytes(threads, addresses, size)
        require(self.written_in[where] != _NEVER, "load of shared memory that no thread wrote")
        require(self.written_in[where] < self.epoch, "race with another thread's store")
        return self.bytes[where]

    def store(self, threads, addresses, rows):
        where = self._bytes(threads, addresses, rows.shape[1])
        alone = len(np.unique(where)) == where.size
        require(alone & (self.written_in[where] == _NEVER), "shared memory is written twice")
        self.written_in[where] = self.epoch
        self.bytes[where] = rows

    def _bytes(self, threads, addresses, size):
        inside = (addresses >= SHARED_BASE) & (addresses + size <= len(self.bytes))
        require(inside, "access outside shared memory")
        words = set(zip((threads // WARP).tolist(), (addresses // 4).tolist(), strict=True))
        banks = {(warp, word % _BANKS) for warp, word in words}
        require(len(banks) == len(words), "a warp's access has a bank conflict")
        return addresses[:, None] + np.arange(size)
