"""Types that the kernels and their arithmetic share. Importing this does not import Pallas."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

Root: TypeAlias = Callable[[jax.Array], jax.Array]


class Roots(NamedTuple):
    rsqrt: Root
    sqrt: Root
