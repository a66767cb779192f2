"""The forms that `xla` takes on a GPU, run on the CPU against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lrnjax._core.op import Target
from lrnjax._ops.l2 import xla as l2_xla
from lrnjax._ops.l2.op import L2
from tests import oracle

GPU = Target("cuda")


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (np.float32, [1e-33, 1e-20, 3e-13, 1e-12, 1, 1e11, 3e12, 1e20, 1e36]),
        (np.float64, [1e-290, 1e-160, 1, 1e160, 1e290]),
    ],
)
def test_l2_at_every_magnitude(x64, dtype, sizes):
    op, sizes = L2((-1,), 0.0), np.array(sizes)[:, None]
    unit, g = (oracle.random((len(sizes), 24), dtype, seed=seed) for seed in (0, 1))

    @jax.jit
    def run(x):
        (y, (norm,)), pull = jax.vjp(lambda x: l2_xla.forward(op, x, save=True, target=GPU), x)
        return y, norm, *pull((jnp.zeros_like(y), (jnp.ones_like(norm),)))

    y, norm, dnorm = run((unit * sizes).astype(dtype))
    expected_y, expected_norm, _ = oracle.l2_all(unit, g, axis=-1, epsilon=0.0)
    oracle.assert_close(y, expected_y)
    oracle.assert_close((np.asarray(norm) / sizes).astype(dtype), expected_norm)
    oracle.assert_close(dnorm, expected_y)
