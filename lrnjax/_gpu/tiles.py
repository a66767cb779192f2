"""The sizes that every kernel's tiles are made of. Importing this does not import Pallas."""

from __future__ import annotations

import math
from collections.abc import Sequence

LANES = 128  # threads in a thread block
WARPS = 4
GROUP = 8  # channels come in multiples of this, which is a multiple of 16 bytes in every dtype


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def view(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, int, int]:
    """`shape` as `(outer, channels, inner)`, where the channels are the adjacent `axes`."""
    first, end = axes[0] % len(shape), axes[-1] % len(shape) + 1
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
