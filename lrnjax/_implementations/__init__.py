"""The back ends. Each knows nothing of the others, and is a module with this interface."""

from __future__ import annotations

from typing import Protocol

import jax

from lrnjax._implementations import conv, native, pallas, xla
from lrnjax._operations import Operation, Target


class Implementation(Protocol):
    def objection(
        self, op: Operation, x: jax.ShapeDtypeStruct, target: Target, *, named: bool
    ) -> str | None:
        """Why it cannot run this call or, unless the user `named` it, why it should not."""

    def forward(
        self, op: Operation, x: jax.Array, *, save: bool, platform: str
    ) -> tuple[jax.Array, jax.Array | None]:
        """The result and, if `save`, the scale or norm."""

    def backward(
        self, op: Operation, x: jax.Array, g: jax.Array, saved: jax.Array | None, *, platform: str
    ) -> jax.Array:
        """The gradient for `x`, from the `saved` scale or norm if there is one."""


# Opaque to XLA and to autodiff. `implementation=None` takes the first without an objection.
KERNELS: dict[str, Implementation] = {"native": native, "pallas": pallas}

# Plain JAX, which XLA can partition and export, and JAX can differentiate.
PLAIN: dict[str, Implementation] = {"xla": xla, "conv": conv}

IMPLEMENTATIONS = KERNELS | PLAIN
