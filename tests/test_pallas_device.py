"""Every real layer against the oracle, on the GPU itself. Skipped without a Hopper GPU."""

import functools

import jax
import jax.numpy as jnp
import oracle
import pytest

import lrnjax
from benchmarks.layers import LAYERS


@pytest.mark.parametrize("last", [True, False], ids=["last", "first"])
@pytest.mark.parametrize("index", [i for i, layer in enumerate(LAYERS) if not layer.within])
def test_real_layers(index, last):
    layer, dtype = LAYERS[index], (jnp.float32, jnp.bfloat16, jnp.float16)[index % 3]
    shape, kwargs = layer.shape(3, last), layer.kwargs(last) | {"alpha": 2.0}
    capability = getattr(jax.devices()[0], "compute_capability", None)
    if capability != "9.0" or jax.__version_info__ < (0, 11, 2):
        pytest.skip("needs a Hopper GPU and jax 0.11.2")
    choice = lrnjax.choose_implementation(jax.ShapeDtypeStruct(shape, dtype), **kwargs)
    assert choice.name == "pallas", choice.reason
    x, g = oracle.random(shape, dtype), oracle.random(shape, dtype, seed=1)
    y, _, dx = oracle.lrn_all(x, g, **kwargs)
    for cache_scale in (True, False):
        norm = functools.partial(lrnjax.local_response_norm, cache_scale=cache_scale, **kwargs)
        actual, pull = jax.vjp(norm, jnp.asarray(x))
        oracle.assert_close(actual, y)
        oracle.assert_close(pull(jnp.asarray(g))[0], dx)
