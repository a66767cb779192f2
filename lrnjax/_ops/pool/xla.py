"""The fused LRN-pool in ordinary JAX, for any layout and any pooling geometry."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from lrnjax._core import jax_compat
from lrnjax._core.op import Gradients, RangeGuard, Residuals, Target
from lrnjax._math.elementwise import along_axis
from lrnjax._ops.pool.max_pool import max_pool, unpool
from lrnjax._ops.pool.op import Pool


@dataclasses.dataclass(frozen=True)
class AroundLRN:
    """A back end that adds the bias, the ReLU and the pooling to one of LRN's."""

    lrn: Any

    def range_guard(self, op: Pool, target: Target) -> RangeGuard:
        """LRN's NaNs reach the results here, so the whole call is redone."""
        guard = self.lrn.range_guard(op.lrn, target)
        return guard._replace(fallback=AroundLRN(guard.fallback))

    def forward(
        self, op: Pool, x: jax.Array, *, save: bool, target: Target
    ) -> tuple[jax.Array, Residuals]:
        u = _relu(op, _with_bias(op, x), target)
        if op.pool_first:
            pooled, winner = max_pool(u, op.windows, target)
            y, _ = self.lrn.forward(op.lrn, pooled, save=False, target=target)
            return y, (winner, pooled)
        v, _ = self.lrn.forward(op.lrn, _stored_on_a_cpu(op, u, target), save=False, target=target)
        y, winner = max_pool(v, op.windows, target)
        return y, (winner,)

    def backward(
        self,
        op: Pool,
        x: jax.Array,
        residuals: Residuals,
        g: jax.Array,
        *,
        wrt: frozenset[str],
        target: Target,
    ) -> tuple[Gradients, jax.Array]:
        constants = frozenset(name.removeprefix("lrn.") for name in wrt - {"bias"})
        winner = residuals[0]
        if op.pool_first:
            z, u, dv = residuals[1], residuals[1], g
        else:
            z = _with_bias(op, x)
            u = _stored_on_a_cpu(op, _relu_again(op, z, target), target)
            dv = _stored_on_a_cpu(op, unpool(g, winner, op.windows, x.shape), target)
        dlrn, du = self.lrn.backward(op.lrn, u, (), dv, wrt=constants, target=target)
        if op.relu:  # test z, not u, so that a GPU need not store u
            du = jnp.where(z <= 0, 0.0, du)
        dop = {f"lrn.{name}": dlrn[name] for name in constants}
        if "bias" in wrt:
            dop["bias"] = du.sum([axis for axis in range(-x.ndim, 0) if axis != op.channel_axis])
        return dop, unpool(du, winner, op.windows, x.shape) if op.pool_first else du


def _stored_on_a_cpu(op: Pool, v: jax.Array, target: Target) -> jax.Array:
    """An accelerator is better off computing `v` again for each tap."""
    return jax_compat.stored(v, op.windows[-1].axis) if target.platform == "cpu" else v


def _with_bias(op: Pool, x: jax.Array) -> jax.Array:
    return x if op.bias is None else x + along_axis(op.bias, x, op.channel_axis)


def _relu(op: Pool, z: jax.Array, target: Target) -> jax.Array:
    """Autodiff needs `where`, whose slope at 0 is 0. Otherwise `maximum` saves a GPU a store."""
    if not op.relu:
        return z
    return jnp.where(z <= 0, 0.0, z) if target.inlined else jnp.maximum(z, 0.0)


def _relu_again(op: Pool, z: jax.Array, target: Target) -> jax.Array:
    """`_relu` as another expression, or a GPU would store the forward pass's result to reuse it."""
    if op.relu and not target.inlined:
        return -jnp.minimum(-z, 0.0)
    return _relu(op, z, target)
