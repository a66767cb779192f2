"""`local_contrast_norm`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import lrnjax
from lrnjax import local_contrast_norm as lcn
from lrnjax._core import chunks, taps
from lrnjax._ops.lcn import xla
from tests import oracle
from tests.family import run

SHAPE = (2, 6, 5, 3)
JARRETT = {"channel_axis": -1, "variance": "residual"}
SCIPY_MODES = {
    "zeros": "constant",
    "edge": "nearest",
    "symmetric": "reflect",
    "reflect": "mirror",
    "wrap": "wrap",
    "ignore": "constant",
}


def step(x, g, implementation=None, **options):
    def both(x, g):
        y, pullback = jax.vjp(functools.partial(lcn, **options), x)
        return y, *pullback(g)

    with lrnjax.prefer_implementation(implementation):
        return run(both, x, g)


def check(x, implementation=None, **options):
    g = oracle.random(x.shape, x.dtype, seed=3)
    y, dx = step(x, g, implementation, **options)
    expected_y, expected = oracle.lcn_step(x, g, **options)
    assert y.dtype == dx.dtype == x.dtype
    oracle.assert_close(y, expected_y)
    oracle.assert_close(dx, expected["x"])


@pytest.mark.parametrize(
    ("variance", "padding"),
    [*(("window", mode) for mode in SCIPY_MODES), ("residual", "ignore"), ("residual", "zeros")],
)
def test_against_scipys_filters(padding, variance, x64):
    x, gaussian = oracle.random(SHAPE, np.float64), variance == "window"

    def filtered(v):
        common = {"mode": SCIPY_MODES[padding], "axes": (1, 2)}
        if gaussian:
            return ndimage.gaussian_filter(v, (1.5, 0.8), radius=(2, 1), **common)
        return ndimage.uniform_filter(v, (5, 3), **common).mean(-1, keepdims=True)

    def blur(v):
        return filtered(v) / (filtered(np.ones(SHAPE)) if padding == "ignore" else 1)

    centred = x - blur(x)
    std = np.sqrt(blur(x * x) - blur(x) ** 2 if gaussian else blur(centred**2))
    expected = centred / np.maximum(std + 0.1, 0.9)
    assert (std < 0.8).any() and (std > 0.8).any()

    options = {"size": (5, 3), "k": 0.1, "minimum": 0.9, "padding": padding}
    options |= {"sigma": (1.5, 0.8)} if gaussian else JARRETT
    oracle.assert_close(run(functools.partial(lcn, **options), x), expected)
    oracle.assert_close(oracle.lcn(x, **options), expected)


@pytest.mark.parametrize("options", [{"padding": "reflect"}, {"channel_axis": -1}, JARRETT])
def test_the_oracles_gradients_are_the_slopes_of_its_values(options):
    point = {"x": oracle.random((4, 3, 2)), "k": 0.1, "minimum": 0.9}
    g = oracle.random((4, 3, 2), seed=3)
    for name, grad in oracle.lcn_step(g=g, size=(2, 3), **point, **options)[1].items():

        def loss(value, name=name):
            return np.vdot(oracle.lcn(size=(2, 3), **point | {name: value}, **options), g)

        oracle.assert_close(grad, oracle.slope(loss, point[name]), 1e-7)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        (SHAPE, np.float32, {"size": (4, 3), "padding": "zeros", "channel_axis": -1}),
        (SHAPE, np.float32, {"size": (2, 3), "axis": (3, 2), "channel_axis": 1, "sigma": 1}),
        (SHAPE, np.float32, {"size": (4, 3), "variance": "residual", "padding": "edge"}),
        (SHAPE, np.float32, {"size": (3, 2), "minimum": 1.0, **JARRETT}),
        (SHAPE, np.float32, {"size": (2, 3, 2), "axis": (1, 2, 3), "padding": "wrap"}),
        (SHAPE, jnp.bfloat16, {"size": 3, "padding": "symmetric"}),
        (SHAPE, np.float16, {"size": 3, "k": 1}),
    ],
)
def test_values_and_the_gradient(shape, dtype, options):
    check(oracle.random(shape, dtype), **options)


@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 5), (0, 1)), ((6, 5, 4), (0, 1)), ((2, 2, 6, 5, 7), (2, 3))]
)
def test_the_default_axes(shape, axis):
    x = oracle.random(shape)
    oracle.assert_close(run(functools.partial(lcn, size=2), x), oracle.lcn(x, 2, axis=axis))


def test_a_gaussian_too_large_to_build():
    with pytest.raises(ValueError, match="size must give at most 10,000,000 weights"):
        lrnjax.gaussian_weights((10**5, 10**5))


def test_a_window_with_too_many_taps_to_unroll(monkeypatch):
    monkeypatch.setattr(taps, "_MOST_UNROLLED", 2)
    check(oracle.random(13), size=5, axis=0, sigma=2)


@pytest.mark.parametrize("variance", ["window", "residual"])
def test_a_large_batch_runs_in_chunks(variance, monkeypatch, x64):
    monkeypatch.setattr(xla, "_CHUNK", 2 * 5 * 4)
    monkeypatch.setattr(chunks, "_LEAST", 1)
    x, g = (oracle.random((2, 3, 5, 4), np.float64, seed=seed) for seed in (0, 3))
    options = {"size": (2, 3), "axis": (2, 3), "variance": variance, "k": 0.1}

    def f(x, sigma):
        return lcn(x, sigma=sigma, **options)

    def derivatives(x, sigma):
        y, pullback = jax.vjp(f, x, sigma)
        return y, *pullback(g), jax.jvp(lambda x: f(x, sigma), [x], [g])[1]

    assert "while" in jax.jit(f).lower(x, 1.5).as_text()
    y, dx, dsigma, dy = run(derivatives, x, 1.5)
    expected_y, expected = oracle.lcn_step(x, g, sigma=1.5, **options)
    oracle.assert_close(y, expected_y)
    oracle.assert_close(dx, expected["x"])
    oracle.assert_close(np.vdot(dy, g), np.vdot(expected["x"], g))
    slope = oracle.slope(lambda sigma: np.vdot(oracle.lcn(x, sigma=sigma, **options), g), 1.5)
    oracle.assert_close(dsigma, slope, 1e-7)


def test_plain_rounds_once():
    check(oracle.random(SHAPE, jnp.bfloat16), "plain", size=(3, 2), **JARRETT)


@pytest.mark.parametrize("padding", ["ignore", "zeros", "reflect"])
def test_a_window_far_wider_than_its_axis(padding):
    check(oracle.random((2, 3)), size=1000, sigma=200, axis=-1, padding=padding)


@pytest.mark.parametrize("options", [{"sigma": 7 / 6}, {"channel_axis": -1}, JARRETT])
def test_a_bright_image_does_not_cancel(options):
    check(oracle.random(SHAPE) + np.float32(1e6), size=3, **options)


@pytest.mark.parametrize("options", [{"sigma": 7 / 6}, {"padding": "edge", **JARRETT}])
def test_a_flat_image_gives_zero_and_finite_derivatives(options):
    options = options | {"axis": 1}
    x, g = np.full(SHAPE, 254.3, np.float32), oracle.random(SHAPE)
    y, dx = step(x, g, size=3, **options)
    assert not y.any()
    oracle.assert_close(dx, oracle.lcn_step(0 * x, g, 3, **options)[1]["x"])
    slope = jax.grad(lambda x: jnp.vdot(lcn(x, 3, **options), g))
    assert np.isfinite(run(lambda x: jax.jvp(slope, [x], [g])[1], x)).all()


def test_a_divisor_of_zero():
    y, dx = step(np.ones(4, np.float32), oracle.random(4), size=3, axis=0, minimum=0)
    assert not y.any() and not dx.any()


def test_each_element_of_mixed_magnitudes():
    """Rows differ by 24 decades. Each is judged by itself, since `x - mean` may cancel."""
    x = (
        oracle.random((24, 8))
        * np.float32(10) ** np.linspace(-12, 12, 24, dtype=np.float32)[:, None]
    )
    g, options = oracle.random(x.shape, seed=3), {"size": 3, "axis": (0, 1), "minimum": 0}
    y, dx = step(x, g, **options)
    expected_y, expected = oracle.lcn_step(x, g, **options)
    for actual, wanted in [(y, expected_y), (dx, expected["x"])]:
        oracle.assert_each_close(actual, wanted, terms=abs(wanted).max(1, keepdims=True))


@pytest.mark.parametrize(("options", "reach"), [({}, 1), ({"variance": "residual"}, 2)])
def test_a_nan_or_an_infinity_stays_inside_its_window(options, reach):
    clean, g = oracle.random((2, 11, 11, 2)), oracle.random((2, 11, 11, 2), seed=3)
    x = clean.copy()
    x[:, 5, 5, 0] = np.nan, np.inf
    distance = np.maximum.outer(*[abs(np.arange(11) - 5)] * 2)[:, :, None] + [0, 99]
    expected_y, expected = oracle.lcn_step(clean, g, 3, **options)
    y, dx = map(np.asarray, step(x, g, size=3, **options))
    assert np.isnan(y[0, distance <= reach]).all()
    oracle.assert_close(y[:, distance > reach], expected_y[:, distance > reach])
    oracle.assert_close(dx[:, distance > 2 * reach], expected["x"][:, distance > 2 * reach])


@pytest.mark.parametrize("options", [{"padding": "reflect", **JARRETT}, {}])
def test_the_gradients_of_sigma_k_and_minimum(options, x64):
    x, g = oracle.random(SHAPE, np.float64), oracle.random(SHAPE, np.float64, seed=3)
    point = {"sigma": np.array([1.5, 0.8]), "k": 0.1, "minimum": 0.9}
    grads = run(jax.grad(lambda point: jnp.vdot(lcn(x, (2, 3), **point, **options), g)), point)
    for name, grad in grads.items():

        def loss(value, name=name):
            return np.vdot(oracle.lcn(x, (2, 3), **point | {name: value}, **options), g)

        oracle.assert_close(grad, oracle.slope(loss, point[name]), 1e-7)


def test_integers_an_empty_input_and_no_implicit_transfer():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 1), np.uint8)
    x = jnp.float32(pixels)
    with jax.transfer_guard("disallow"):
        y = lcn(x, 3, sigma=1.0, k=1)
    oracle.assert_close(y, oracle.lcn(pixels, 3, sigma=1.0, k=1))
    np.testing.assert_array_equal(lcn(pixels, 3, sigma=1.0, k=1), y, strict=True)
    assert lcn(np.ones((2, 0, 3, 1)), padding="edge").shape == (2, 0, 3, 1)


def test_per_example_gradients_of_a_sigma_made_outside_the_mesh():
    x, g, sigma = oracle.random((2, 8)), oracle.random((2, 8), seed=3), jnp.float32(1.5)
    slope = jax.grad(lambda sigma, x, g: (lcn(x, 4, sigma=sigma, axis=0) * g).sum())
    with jax.set_mesh(jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Explicit,))):
        slopes = run(jax.vmap(slope, (None, 0, 0)), sigma, *jax.device_put((x, g), jax.P("a")))
    above, below = (oracle.lcn(x, 4, sigma=1.5 + h, axis=1) for h in (1e-6, -1e-6))
    oracle.assert_close(slopes, ((above - below) / 2e-6 * g).sum(1))


def test_explicit_sharding_through_the_window_and_the_channels():
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    x, g = oracle.random((6, 5, 4)), oracle.random((6, 5, 4), seed=3)
    with jax.set_mesh(mesh):
        y, dx = step(*jax.device_put((x, g), jax.P("a", None, "b")), size=3, channel_axis=-1)
    assert y.sharding.spec == jax.P("a", None, "b")
    expected_y, expected = oracle.lcn_step(x, g, 3, channel_axis=-1)
    oracle.assert_close(y, expected_y)
    oracle.assert_close(dx, expected["x"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones(4)}, ValueError, "axis must be given .* axis=0 for a signal"),
        ({"x": np.ones((2, 6, 5))}, ValueError, r"axis=\(0, 1\) for one .* axis=\(1, 2\) for a"),
        ({"size": 10**9}, ValueError, "size must be at most 10,000,000, got 1000000000"),
        ({"x": np.ones(SHAPE, np.complex64)}, TypeError, "x must have dtype"),
        ({"size": 0}, ValueError, "size must be at least 1, got 0"),
        ({"size": 2.5}, TypeError, "size must be an integer, got 2.5"),
        ({"size": (3, 3, 3)}, ValueError, r"size must be a number, or 2 of them .* \(3, 3, 3\)"),
        ({"sigma": 0}, ValueError, "sigma must be greater than 0, got 0"),
        ({"sigma": [1.0]}, ValueError, "sigma must be a number, or 2 of them"),
        ({"axis": ()}, ValueError, "axis must name at least one axis"),
        ({"channel_axis": 1}, ValueError, "channel_axis must not be one of the window's axes"),
        ({"channel_axis": 4}, ValueError, "channel_axis must be from -4 to 3"),
        ({"variance": "sample"}, ValueError, "variance must be one of 'window', 'residual'"),
        ({"k": -1}, ValueError, "k must be at least 0, got -1"),
        ({"minimum": np.nan}, ValueError, "minimum must be finite, got nan"),
        ({"padding": "SAME"}, ValueError, "padding must be one of 'ignore', 'zeros'"),
    ],
)
def test_bad_arguments_are_named_under_jit_too(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: lcn(**{"x": np.ones(SHAPE)} | change))
