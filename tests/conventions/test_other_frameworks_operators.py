"""Other operators in full: every output, and the backward pass from the inputs theirs takes."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import lrnjax
from lrnjax import conventions
from tests import oracle


def inputs(layout, dtype=np.float32):
    """Activations after a ReLU, with one all-zero pixel, and a cotangent."""
    x, g = np.random.default_rng(0).standard_normal((2, 2, 9, 3, 4))
    x = np.maximum(3 * x, 0)
    x[0, :, 0, 0] = 0
    order = ["NCHW".index(letter) for letter in layout]
    return x.transpose(order).astype(dtype), g.transpose(order).astype(dtype)


def reference(x, g, layout, size, a, beta, k):
    """y, scale and dx in float64, where `a` multiplies the window's sum."""
    constants = {"alpha": a, "beta": beta, "k": k, "reduction": "sum"}
    return oracle.lrn_all(x, g, size, axis=layout.index("C"), **constants)


def assert_close(actual, expected, dtype=np.float32):
    assert actual.dtype == dtype and actual.shape == expected.shape
    tolerance = 16 * np.finfo(dtype).eps
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def test_the_example_in_caffe2s_documentation():
    x = np.full((1, 1, 1, 1), 2.7344604, np.float32)
    settings = conventions.caffe2(size=11, alpha=0.001, beta=0.5, bias=2.0, order="NHWC")
    y, y_scale = lrnjax.local_response_norm(x, **settings, return_scale=True)
    np.testing.assert_allclose([y.item(), y_scale.item()], [1.9332271, 2.0006797], rtol=3e-7)


@pytest.mark.parametrize(("layout", "size"), [("NCHW", 11), ("NHWC", 4)])
def test_caffe2_gives_y_scale_and_its_gradient_needs_none(layout, size):
    x, g = inputs(layout)
    settings = conventions.caffe2(size, 0.9, 0.6, 2.0, layout)
    y, scale, dx = reference(x, g, layout, size, 0.9 / size, 0.6, 2.0)
    actual, actual_scale = lrnjax.local_response_norm(x, **settings, return_scale=True)
    assert_close(actual, y)
    assert_close(actual_scale, scale)
    assert_close(lrnjax.local_response_norm_grad(x, g, **settings), dx)
    _, vjp = jax.vjp(lambda x: lrnjax.local_response_norm(x, **settings, cache_scale=False), x)
    assert_close(vjp(g)[0], dx)
    (saved,) = [leaf for leaf in jax.tree.leaves(vjp) if np.size(leaf) == x.size]
    np.testing.assert_array_equal(np.ravel(saved), x.ravel())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_paddle_gives_mid_out_and_its_gradient_reads_it(layout):
    x, g = inputs(layout)
    settings = conventions.paddle(n=5, k=2.0, alpha=0.3, beta=0.75, data_format=layout)
    out, vjp, mid_out = jax.vjp(
        lambda x: lrnjax.local_response_norm(x, **settings, return_scale=True), x, has_aux=True
    )
    expected = reference(x, g, layout, 5, 0.3, 0.75, 2.0)
    jax.tree.map(assert_close, (out, mid_out, *vjp(g)), tuple(expected))

    # Paddle's backward takes no k, so a MidOut made with another k must decide the result.
    _, mid_out, dx = reference(x, g, layout, 5, 0.3, 0.75, 7.0)
    mid_out = mid_out.astype(np.float32)
    assert_close(lrnjax.local_response_norm_grad(x, g, scale=mid_out, **settings), dx)


@pytest.mark.parametrize(
    ("api", "layout", "dtype"), [("linen", "NHWC", np.float32), ("nnx", "NCHW", np.float64)]
)
def test_bigdls_layer_with_zeros_in_the_input(api, layout, dtype):
    x, g = inputs(layout, dtype)
    y, _, dx = reference(x, g, layout, 5, 1.0 / 5, 0.75, 1.0)
    layer = getattr(lrnjax, api).LocalResponseNorm(**conventions.bigdl(format=layout))
    with jax.enable_x64(dtype == np.float64):
        actual, vjp = jax.vjp(layer.bind({}) if api == "linen" else layer, x)
        assert_close(actual, y, dtype)
        assert_close(vjp(g)[0], dx, dtype)


@pytest.mark.parametrize(("api", "dtype"), [("linen", np.float64), ("nnx", np.float32)])
def test_mycaffes_layer_gives_y_its_norm_and_the_gradient(api, dtype):
    x, g = np.random.default_rng(0).standard_normal((2, 2, 9, 3, 4)).astype(dtype)
    layer = getattr(lrnjax, api).L2Normalize(axis=1, return_norm=True)
    with jax.enable_x64(dtype == np.float64):
        y, vjp, norm = jax.vjp(layer.bind({}) if api == "linen" else layer, x, has_aux=True)
        for actual, expected in zip((y, norm, *vjp(g)), oracle.l2_all(x, g, axis=1), strict=True):
            assert_close(actual, expected, dtype)


def test_pixel_norm_is_flaxs_rms_norm():
    x = 1e-4 * oracle.random((2, 9))  # so small that epsilon matters
    y = jax.jit(nn.RMSNorm(epsilon=1e-8, use_scale=False).apply)({}, x)
    assert_close(y, x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + 1e-8))
