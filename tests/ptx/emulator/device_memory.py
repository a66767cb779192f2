"""A kernel's operands and results, which may be far larger than this machine's memory.

An operand is a few values that repeat, and a result is a record of what was stored in it.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.ptx.emulator.faults import require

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
        self.stores[number].append((indices, bits))

    def results(self):
        """A `Written` for each. No element may be stored twice."""
        return [self._written(number) for number in self.stores]

    def _written(self, number):
        if not self.stores[number]:
            return Written(np.zeros(0, int), np.zeros(0, self.types[number].dtype))
        indices, bits = map(np.concatenate, zip(*self.stores[number], strict=True))
        distinct, first = np.unique(indices, return_index=True)
        require(len(distinct) == len(indices), "an element is stored twice")
        return Written(distinct, bits[first].view(self.types[number].dtype))

    def _locate(self, addresses, size):
        """The buffer that an access is for, and the offset there of each of its bytes."""
        number = int(addresses[0]) // _SPACING - 1
        require(0 <= number < len(self.sizes), "access outside every buffer")
        starts = addresses - ((number + 1) * _SPACING + _ALIGNMENT)
        inside = (starts >= 0) & (starts + size <= self.sizes[number])
        require(inside, f"access out of the bounds of buffer {number}")
        return number, starts[:, None] + np.arange(size)
