"""Four operators in full: every output, and the backward pass from the inputs that theirs takes."""

import re

import jax
import numpy as np
import pytest

import lrnjax
import lrnjax.linen
import lrnjax.nnx
from lrnjax import conventions
from tests import oracle

LAYOUTS = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])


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


class TestCaffe2:
    def test_the_example_in_its_documentation(self):
        x = np.full((1, 1, 1, 1), 2.7344604, np.float32)
        settings = conventions.caffe2(size=11, alpha=0.001, beta=0.5, bias=2.0, order="NHWC")
        y, y_scale = lrnjax.local_response_norm(x, **settings, return_scale=True)
        np.testing.assert_allclose([y.item(), y_scale.item()], [1.9332271, 2.0006797], rtol=3e-7)

    @LAYOUTS
    @pytest.mark.parametrize("size", [4, 11])
    def test_lrn_gives_y_and_y_scale(self, layout, size):
        x, g = inputs(layout)
        settings = conventions.caffe2(size, 0.9, 0.6, 2.0, layout)
        y, scale, _ = reference(x, g, layout, size, 0.9 / size, 0.6, 2.0)
        actual, actual_scale = lrnjax.local_response_norm(x, **settings, return_scale=True)
        assert_close(actual, y)
        assert_close(actual_scale, scale)
        assert_close(lrnjax.local_response_norm(x, **settings), y)

    @LAYOUTS
    @pytest.mark.parametrize("size", [4, 11])
    def test_lrn_gradient_needs_no_saved_scale(self, layout, size):
        x, g = inputs(layout)
        settings = conventions.caffe2(size, 0.9, 0.6, 2.0, layout)
        *_, dx = reference(x, g, layout, size, 0.9 / size, 0.6, 2.0)
        assert_close(lrnjax.local_response_norm_grad(x, g, **settings), dx)
        _, vjp = jax.vjp(lambda x: lrnjax.local_response_norm(x, **settings, cache_scale=False), x)
        assert_close(vjp(g)[0], dx)
        saved = [leaf for leaf in jax.tree.leaves(vjp) if np.size(leaf) == x.size]
        assert len(saved) == 1
        np.testing.assert_array_equal(np.ravel(saved[0]), x.ravel())


class TestPaddle:
    @LAYOUTS
    def test_lrn_gives_out_and_mid_out(self, layout):
        x, g = inputs(layout)
        settings = conventions.paddle(n=5, k=2.0, alpha=0.3, beta=0.75, data_format=layout)
        out, mid_out, _ = reference(x, g, layout, 5, 0.3, 0.75, 2.0)
        actual, actual_mid = lrnjax.local_response_norm(x, **settings, return_scale=True)
        assert_close(actual, out)
        assert_close(actual_mid, mid_out)

    @LAYOUTS
    @pytest.mark.parametrize("k", [2.0, 7.0])
    def test_lrn_grad_reads_mid_out(self, layout, k):
        # Paddle's backward takes no k, so a MidOut made with another k must decide the result.
        x, g = inputs(layout)
        settings = conventions.paddle(n=5, k=2.0, alpha=0.3, beta=0.75, data_format=layout)
        _, mid_out, dx = reference(x, g, layout, 5, 0.3, 0.75, k)
        mid_out = mid_out.astype(np.float32)
        assert_close(lrnjax.local_response_norm_grad(x, g, scale=mid_out, **settings), dx)

    @LAYOUTS
    def test_autodiff_through_out_alone(self, layout):
        x, g = inputs(layout)
        settings = conventions.paddle(alpha=0.3, data_format=layout)
        *_, dx = reference(x, g, layout, 5, 0.3, 0.75, 2.0)
        _, vjp, _ = jax.vjp(
            lambda x: lrnjax.local_response_norm(x, **settings, return_scale=True), x, has_aux=True
        )
        assert_close(vjp(g)[0], dx)


class TestBigDL:
    @LAYOUTS
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    @pytest.mark.parametrize("api", ["linen", "nnx"])
    def test_forward_and_backward_with_zeros_in_the_input(self, layout, dtype, api):
        x, g = inputs(layout, dtype)
        y, _, dx = reference(x, g, layout, 5, 1.0 / 5, 0.75, 1.0)
        layer = getattr(lrnjax, api).LocalResponseNorm(**conventions.bigdl(format=layout))
        with jax.enable_x64(dtype == np.float64):
            actual, vjp = jax.vjp(layer.bind({}) if api == "linen" else layer, x)
            assert_close(actual, y, dtype)
            assert_close(vjp(g)[0], dx, dtype)

    @LAYOUTS
    def test_gradient_at_zero(self, layout):
        x, g = inputs(layout)
        settings = conventions.bigdl(k=16.0, format=layout)
        dx = lrnjax.local_response_norm_grad(np.zeros_like(x), g, **settings)
        assert_close(dx, g / 8)

    @pytest.mark.parametrize("api", [lrnjax.linen, lrnjax.nnx])
    def test_layers_print_their_settings(self, api):
        text = str(api.LocalResponseNorm(**conventions.bigdl(7, 0.25, 0.625, 3.5, "NHWC")))
        plain = re.sub(r"\x1b\[[\d;]*m| ", "", text)
        for part in ("LocalResponseNorm", "size=7", "alpha=0.25", "beta=0.625", "k=3.5", "axis=-1"):
            assert part in plain

    @pytest.mark.parametrize("api", [lrnjax.linen, lrnjax.nnx])
    def test_layers_compare_by_value(self, api):
        def layer(**arguments):
            return api.LocalResponseNorm(**conventions.bigdl(**arguments))

        assert layer() == layer(size=5, alpha=1)
        assert hash(layer()) == hash(layer(size=5, alpha=1))
        for name, value in {
            "size": 3,
            "alpha": 0.5,
            "beta": 0.5,
            "k": 2.0,
            "format": "NHWC",
        }.items():
            assert layer() != layer(**{name: value})


class TestMyCaffe:
    @pytest.mark.parametrize(("dtype", "x64"), [(np.float32, False), (np.float64, True)])
    def test_forward_norm_and_backward(self, dtype, x64):
        x, g = np.random.default_rng(0).standard_normal((2, 2, 9, 3, 4)).astype(dtype)
        y, norm, dx = oracle.l2_all(x, g, axis=1)
        with jax.enable_x64(x64):
            assert_close(lrnjax.l2_normalize(x, axis=1, return_norm=True)[1], norm, dtype)
            for function in (
                lambda x: lrnjax.l2_normalize(x, axis=1),
                lrnjax.linen.L2Normalize(axis=1).bind({}),
                lrnjax.nnx.L2Normalize(axis=1),
            ):
                actual, vjp = jax.vjp(function, x)
                assert_close(actual, y, dtype)
                assert_close(vjp(g)[0], dx, dtype)
