"""A kernel's operands and results, which may be far larger than this machine's memory.

An operand is a few values that repeat, and a result is a record of what was stored in it.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.h100.emulator.faults import require

_SPACING = 2**40  # between the buffers, so that a stray address lies in none
_ALIGNMENT = 256  # all that Mosaic GPU's runtime promises


class Written(NamedTuple):
    """The elements of a result that were stored: their flat indices in order, and their values."""

    indices: np.ndarray
    values: np.ndarray


class DeviceMemory:
    def __init__(self, operands, types, order):
        """`types` are those of the operands and then the results, and the flat `operands` repeat
        to fill theirs. The kernel's parameter `i` points to buffer number `order[i]`.
        """
        self.types = types
        self.sizes = [math.prod(v.shape) * v.dtype.itemsize for v in types]
        self.operands = [np.asarray(v).ravel().view(np.uint8) for v in operands]
        self.stores = {number: [] for number in range(len(operands), len(types))}
        self.parameters = [(number + 1) * _SPACING + _ALIGNMENT for number in order]
        self.block = None  # the index of the thread block that is running

    def load(self, _threads, addresses, size):
        """A row of `size` bytes from each address."""
        number, offsets = self._locate(addresses, size)
        require(number not in self.stores, "load from a result")
        operand = self.operands[number]
        return operand[offsets % len(operand)]

    def store(self, _threads, addresses, rows):
        number, offsets = self._locate(addresses, rows.shape[1])
        require(number in self.stores, "store to an operand")
        dtype = self.types[number].dtype
        indices = offsets[:, :: dtype.itemsize].ravel() // dtype.itemsize
        bits = rows.view(f"u{dtype.itemsize}").flatten()
        self.stores[number].append((indices, bits, np.full(len(bits), self.block)))

    def results(self):
        """A `Written` for each. An element must get only one value, from only one thread block."""
        return [self._written(number) for number in self.stores]

    def _written(self, number):
        require(len(self.stores[number]) > 0, "a result is never stored")
        indices, bits, blocks = map(np.concatenate, zip(*self.stores[number], strict=True))
        distinct, first, inverse = np.unique(indices, return_index=True, return_inverse=True)
        require(blocks == blocks[first][inverse], "two thread blocks store one element")
        require(bits == bits[first][inverse], "one element gets two values")
        return Written(distinct, bits[first].view(self.types[number].dtype))

    def _locate(self, addresses, size):
        """The buffer that an access is for, and the offset there of each of its bytes."""
        number = int(addresses[0]) // _SPACING - 1
        require(0 <= number < len(self.sizes), "access outside every buffer")
        starts = addresses - ((number + 1) * _SPACING + _ALIGNMENT)
        inside = (starts >= 0) & (starts + size <= self.sizes[number])
        require(inside, f"access out of the bounds of buffer {number}")
        return number, starts[:, None] + np.arange(size)
