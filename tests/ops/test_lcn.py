"""`local_contrast_norm`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import lrnjax
from lrnjax import local_contrast_norm as lcn
from lrnjax._math import slices
from lrnjax._ops.lcn import formula
from tests import oracle
from tests.family import QUICKLY, run
from tests.oracle.lcn import lcn_all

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

# Each is one compiled program, which many inputs go through. `k` and `minimum` are traced.
PROGRAMS = {
    "window": {"size": (2, 3)},
    "channels": {"size": (4, 2), "sigma": 1.5, "channel_axis": -1, "padding": "reflect"},
    "residual": {"size": 4, "axis": 1, "padding": "zeros", **JARRETT},
}


def with_gradients(**options):
    """`(point, g)` to y, and a gradient for everything in `point`."""

    def both(point, g):
        y, pullback = jax.vjp(lambda point: lcn(**point, **options), point)
        return y, pullback(g)[0]

    return jax.jit(both, compiler_options=QUICKLY)


@functools.cache
def program(name):
    return with_gradients(**PROGRAMS[name]), PROGRAMS[name]


def at(x, k=0, minimum=1e-4):
    return {"x": np.float32(x), "k": np.float32(k), "minimum": np.float32(minimum)}


def check(step, options, point):
    x = point["x"]
    g = oracle.random(x.shape, x.dtype, seed=3)
    if "k" in point:  # so that a scalar's sum does not cancel
        g += np.float32(np.sign(oracle.lcn(**point, **options)))
    y, grads = step(point, g)
    expected_y, expected = oracle.lcn_step(g=g, **point, **options)
    assert y.dtype == grads["x"].dtype == x.dtype
    oracle.assert_close(y, expected_y)
    for name, grad in grads.items():
        oracle.assert_close(grad, expected[name])


def check_each(step, options, point, g, *, nan_allowed=False):
    """Each element against the size of its own terms, which may cancel."""
    y, grads = step(point, g)
    expected_y, expected, std, gain = lcn_all(g=g, **point, **options)
    around = (1, 3, 3, 5 if "channel_axis" in options else 1)
    dx_terms = ndimage.maximum_filter(np.maximum(abs(g) * gain, abs(expected["x"])), around)
    for actual, wanted, terms in [
        (np.asarray(y), expected_y, np.maximum(abs(expected_y), std * gain)),
        (np.asarray(grads["x"]), expected["x"], dx_terms),
    ]:
        judged = np.isfinite(actual) | (not nan_allowed)
        terms = terms[judged] + 16 * float(np.finfo(np.float32).tiny) / 3e-6
        oracle.assert_each_close(actual[judged], wanted[judged], terms=terms)


def extreme_points():
    """Every magnitude, alike and mixed within an image, with and without a least divisor."""
    x = oracle.random(SHAPE)
    rows = 10 ** np.reshape([-34, -33, -32, 35, 36, 37], (6, 1, 1)).astype(float)
    mixed = [oracle.mixed_magnitudes(SHAPE, decades=decades) for decades in (4, 12, 34)]
    alike = [x * 10.0**p for p in (-34, -25, -19, -12, -9, 9, 12, 17, 20, 30)]
    for image in [*alike, *mixed, x * rows, x / abs(x).max() * 3.4e38]:
        yield at(image, minimum=0)
        if abs(image).min() > 1e-30:  # or `x - mean` may be below the least normal number
            yield from (at(image), at(image, k=abs(image).max() / 8))


@pytest.mark.parametrize(
    ("variance", "padding"),
    [*(("window", mode) for mode in SCIPY_MODES), ("residual", "ignore"), ("residual", "zeros")],
)
def test_the_oracle_against_scipys_filters(padding, variance):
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
    oracle.assert_close(oracle.lcn(x, **options), expected)


@pytest.mark.parametrize("options", [{"padding": "reflect"}, {"channel_axis": -1}, JARRETT])
def test_the_oracles_gradients_are_the_slopes_of_its_values(options):
    point = {"x": oracle.random((4, 3, 2)), "k": 0.1, "minimum": 0.9}
    g = oracle.random((4, 3, 2), seed=3)
    for name, grad in oracle.lcn_step(g=g, size=(2, 3), **point, **options)[1].items():

        def loss(value, name=name):
            return np.vdot(oracle.lcn(size=(2, 3), **point | {name: value}, **options), g)

        oracle.assert_close(grad, oracle.slope(loss, point[name]), 1e-7)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_every_gradient(name):
    check(*program(name), at(oracle.random(SHAPE), k=0.1, minimum=0.9))


@pytest.mark.parametrize("name", ["window", "channels"])
def test_a_bright_image_does_not_cancel(name):
    check(*program(name), at(oracle.random(SHAPE) + np.float32(1e6)))


@pytest.mark.parametrize("brightness", [254.3, 1e-30, 3e38])
@pytest.mark.parametrize("name", ["window", "channels"])
def test_a_flat_image_gives_zero(name, brightness):
    (step, options), x, g = program(name), np.full(SHAPE, brightness), oracle.random(SHAPE)
    for minimum in (1e-4, 1e-30):
        y, grads = step(at(x, minimum=minimum), g)
        assert not np.asarray(y).any()
        expected = oracle.lcn_step(g=g, **at(0 * x, minimum=minimum), **options)[1]
        oracle.assert_close(grads["x"], expected["x"])
    assert not any(np.asarray(v).any() for v in jax.tree.leaves(step(at(x, minimum=0), g)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_whole_range(name):
    for point in extreme_points():
        for cotangent in (1, 1e-15):
            check_each(*program(name), point, oracle.random(SHAPE, seed=3) * np.float32(cotangent))
    for size in (1e-30, 1e30):
        check(*program(name), at(oracle.random(SHAPE) * size, k=0.1 * size, minimum=0.9 * size))


def test_plain_is_right_or_nan():
    options, g = {"size": 2}, oracle.random(SHAPE, seed=3)
    step = with_gradients(**options)
    with lrnjax.prefer_implementation("plain"):
        check_each(step, options, at(oracle.random(SHAPE), minimum=0), g)
        assert not np.asarray(step(at(np.ones(SHAPE), minimum=0), g)[0]).any()
        for point in extreme_points():
            check_each(step, options, point, g, nan_allowed=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_nan_or_an_infinity_stays_inside_its_window(name):
    (step, options), x, g = program(name), oracle.random(SHAPE), oracle.random(SHAPE, seed=3)
    x[:, 0, 0, 0] = np.nan
    expected_y, expected = oracle.lcn_step(g=g, **at(x), **options)
    x[1, 0, 0, 0] = np.inf
    y, grads = step(at(x), g)
    for actual, wanted in [(np.asarray(y), expected_y), (np.asarray(grads["x"]), expected["x"])]:
        beyond = np.isfinite(wanted)
        assert beyond.mean() > 0.4 and not np.isfinite(actual[:, 0, 0, 0]).any()
        oracle.assert_close(actual[beyond], wanted[beyond])


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        (SHAPE, np.float32, {"size": (2, 3), "axis": (3, 2), "channel_axis": 1, "sigma": 1}),
        (SHAPE, np.float32, {"size": (2, 3, 2), "axis": (1, 2, 3), "padding": "wrap"}),
        (SHAPE, np.float32, {"size": (4, 3), "variance": "residual", "padding": "edge"}),
        (SHAPE, jnp.bfloat16, {"size": (3, 2), "padding": "symmetric", **JARRETT}),
        (SHAPE, np.float16, {"size": (2, 3), "k": 1, "padding": "zeros"}),
        ((6, 5), np.float32, {"size": 2}),
        ((6, 5, 4), np.float32, {"size": 2}),
        ((2, 2, 3, 5, 7), np.float32, {"size": 2}),
        *(
            ((2, 3), np.float32, {"size": 1000, "sigma": 200, "axis": -1, "padding": padding})
            for padding in ("ignore", "zeros", "reflect")
        ),
    ],
)
def test_layouts_and_windows(shape, dtype, options):
    """All implementations share the window, and "plain" compiles fastest."""
    x = oracle.random(shape, dtype)
    with lrnjax.prefer_implementation("plain"):
        y = run(functools.partial(lcn, **options), x)
    assert y.dtype == dtype
    oracle.assert_close(y, oracle.lcn(x, **options))


def test_a_window_with_too_many_taps_to_unroll_in_bfloat16(monkeypatch):
    monkeypatch.setattr(slices, "_MOST_UNROLLED", 2)
    options = {"size": 5, "axis": 0, "sigma": 2, "padding": "edge"}
    check(with_gradients(**options), options, {"x": oracle.random(13, jnp.bfloat16)})


def test_sigma_and_tangents_of_a_batch_in_pieces_in_float64(monkeypatch):
    monkeypatch.setattr(formula, "_PIECE", 2 * 5 * 4)
    x, g = (oracle.random((2, 3, 5, 4), np.float64, seed=seed) for seed in (0, 3))
    options, sigma = {"size": (2, 3), "axis": (2, 3), "minimum": 0}, np.array([1.5, 0.8])

    def f(x, sigma):
        with jax.enable_x64(True):
            return lcn(x, sigma=sigma, **options)

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def derivatives(x, sigma, g, dx):
        y, pullback = jax.vjp(f, x, sigma)
        return y, *pullback(g), jax.jvp(lambda x: f(x, sigma), [x], [dx])[1]

    expected_y, expected = oracle.lcn_step(x, g, sigma=sigma, **options)
    slope = oracle.slope(lambda sigma: np.vdot(oracle.lcn(x, sigma=sigma, **options), g), sigma)
    with jax.enable_x64(True):
        assert "length=3" in str(jax.make_jaxpr(f)(x, sigma))
        for factor in (1, 2.0**1000, 2.0**-900):
            y, dx, dsigma, dy = jax.device_get(derivatives(factor * x, sigma, g, factor * g))
            oracle.assert_close(y, expected_y)
            oracle.assert_close(dx * factor, expected["x"])
            oracle.assert_close(np.vdot(dy, g), np.vdot(expected["x"], g))
            oracle.assert_close(dsigma, slope, 1e-7)


def test_the_gradient_of_sigma_needs_little_memory():
    x = jax.ShapeDtypeStruct((1, 128, 128, 3), np.float32)  # one image, which has no pieces
    slope = jax.grad(lambda sigma, x, g: jnp.vdot(lcn(x, (31, 3), sigma=sigma), g))
    memory = jax.jit(slope).lower(1.5, x, x).compile(QUICKLY).memory_analysis()
    assert memory.temp_size_in_bytes <= 12 * 4 * x.size


def test_integers_an_empty_input_and_no_implicit_transfer():
    pixels, options = np.uint8([3, 200, 7, 255]), {"size": 2, "axis": 0, "sigma": 1.0, "k": 1}
    x = jnp.float32(pixels)
    with jax.transfer_guard("disallow"):
        y = lcn(x, **options)
    oracle.assert_close(y, oracle.lcn(pixels, **options))
    np.testing.assert_array_equal(lcn(pixels, **options), y, strict=True)
    assert lcn(np.ones((2, 0, 3, 1)), padding="edge").shape == (2, 0, 3, 1)


def test_per_example_gradients_of_a_sigma_made_outside_the_mesh():
    x, g, sigma = oracle.random((2, 8, 2)), oracle.random((2, 8, 2), seed=3), jnp.float32(1.5)
    options = {"size": 3, "axis": -2, "k": 0.1, **JARRETT}
    slope = jax.grad(lambda sigma, x, g: (lcn(x, sigma=sigma, **options) * g).sum())
    with jax.set_mesh(jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Explicit,))):
        slopes = run(jax.vmap(slope, (None, 0, 0)), sigma, *jax.device_put((x, g), jax.P("a")))
    above, below = (oracle.lcn(x, sigma=1.5 + h, **options) for h in (1e-6, -1e-6))
    oracle.assert_close(slopes, ((above - below) / 2e-6 * g).sum((1, 2)))


def test_explicit_sharding_through_the_window_and_the_channels():
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    options, spec = {"size": 3, "axis": 0, "channel_axis": -1}, jax.P("a", "b")
    step = with_gradients(**options)

    def sharded(point, g):
        with jax.set_mesh(mesh):
            y, grads = step(*jax.device_put((point, g), spec))
        assert y.sharding.spec == spec
        return y, grads

    for first_row in (1, 1e25):  # on some devices only
        x = oracle.random((6, 4))
        x[0] *= first_row
        check(sharded, options, {"x": x})


def test_a_gaussian_too_large_to_build():
    with pytest.raises(ValueError, match="size must give at most 10,000,000 weights"):
        lrnjax.gaussian_weights((10**5, 10**5))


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
