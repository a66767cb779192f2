"""The kernels lower for CUDA on a host that has neither a GPU nor jax's plugin for one."""

import re

import jax
import jax.numpy as jnp
import pytest

import lrnjax


def lower(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels(text):
    return len(re.findall(r"custom_call @mosaic_gpu", text))


@pytest.mark.parametrize(("axis", "cache_scale"), [(-1, True), (1, False)])
def test_lowers_for_cuda_to_one_kernel_each_way(axis, cache_scale):
    def norm(x):
        return lrnjax.local_response_norm(
            x, axis=axis, cache_scale=cache_scale, implementation="pallas"
        )

    def both(x, g):
        y, pull = jax.vjp(norm, x)
        return y, pull(g)

    x = jax.ShapeDtypeStruct((2, 3, 13, 24), jnp.bfloat16)
    text = lower(both, x, x)
    assert kernels(text) == 2 and "transpose %" not in text


@pytest.mark.parametrize(
    ("shape", "axis", "kwargs"),
    [
        ((3, 5), 1, {"beta": -1.3, "k": 0.0}),
        ((3, 5), 0, {"alpha": 0.0}),
        ((4, 33), 0, {"beta": 0.0}),
    ],
)
def test_every_branch_of_the_maths_lowers(x64, shape, axis, kwargs):
    def norm(x):
        options = {"axis": axis, "implementation": "pallas", **kwargs}
        y, scale = lrnjax.local_response_norm(x, 2, return_scale=True, **options)
        return lrnjax.local_response_norm_grad(x, y, 2, **options), scale

    assert kernels(lower(norm, jax.ShapeDtypeStruct(shape, jnp.float32))) == 2


def test_lowers_inside_shard_map_and_vmap():
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    norm = jax.vmap(lambda x: lrnjax.local_response_norm(x, implementation="pallas"))
    f = jax.shard_map(norm, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    text = lower(f, jax.ShapeDtypeStruct((4, 9, 16), jnp.float32))
    # Each device's 2 x 9 x 16 elements. tests/ptx checks the compiled program.
    (call,) = re.findall(r"custom_call @mosaic_gpu.*", text)
    assert call.rpartition(" : ")[2].startswith("(tensor<288xf32>)")


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float16"), (1, "float32"), ((1, 2), "bfloat16")])
def test_l2_lowers_for_cuda_to_one_kernel_each_way(x64, axis, dtype):
    def both(x, g):
        y, pull = jax.vjp(lambda x: lrnjax.l2_normalize(x, axis=axis, implementation="pallas"), x)
        return y, pull(g)

    x = jax.ShapeDtypeStruct((2, 8, 13, 25), dtype)
    assert kernels(lower(both, x, x)) == 2
