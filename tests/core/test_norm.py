"""The overflow-safe norm in each platform's form, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lrnjax._core.norm import scaled_norm
from lrnjax._core.op import Target
from lrnjax._ops.l2 import xla
from lrnjax._ops.l2.api import make_l2_op
from tests import oracle


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (np.float32, [1e-32, 1e-20, 3e-13, 1e-12, 1, 5e3, 2e4, 1e11, 3e12, 1e20, 1e36]),
        (np.float64, [1e-260, 1e-160, 1, 1e160, 1e290]),
    ],
)
def test_l2_at_every_magnitude(x64, platform, dtype, sizes):
    sizes = np.array(sizes)[:, None]
    unit = oracle.random((len(sizes), 24), dtype)
    op = make_l2_op(unit, -1, 0.0)

    @jax.jit
    def run(x):
        (y, (norm,)), pullback = jax.vjp(
            lambda x: xla.forward(op, x, save=True, target=Target(platform)), x
        )
        return y, norm, *pullback((jnp.zeros_like(y), (jnp.ones_like(norm),)))

    y, norm, norms_gradient = run((unit * sizes).astype(dtype))
    expected_y, expected_norm, _ = oracle.l2_all(unit, unit, axis=-1, epsilon=0.0)
    oracle.assert_close(y, expected_y)
    oracle.assert_close((np.asarray(norm) / sizes).astype(dtype), expected_norm)
    oracle.assert_close(norms_gradient, expected_y)


def test_the_gpus_form_inside_shard_map(x64):
    sizes = np.array([[1], [1e-240], [3e37], [1e300], [np.inf], [np.nan]])
    x = oracle.random((6, 40), np.float64)
    mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    def norm(x):
        scaled, factor = scaled_norm(x, (-1,), Target("cuda"))
        return scaled / factor

    expected = np.linalg.norm(x, axis=1, keepdims=True) * sizes
    np.testing.assert_allclose(norm(x * sizes), expected, rtol=1e-14)
