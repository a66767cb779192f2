"""Runs docs/recipes.md, and holds each recipe to its definition."""

import jax
import numpy as np
import pytest
from scipy import ndimage, signal

from tests import family, oracle
from tests.docs.recipes import IMPORTS, PAGE, RECIPES, run
from tests.layers.conftest import compile_quickly as compile_quickly
from tests.support import run_python


def windows(x, size):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))


def test_a_pytorch_net_without_pytorch():
    """tests/parity runs the recipe's second half, against PyTorch itself."""
    shapes = {"0.weight": (8, 3, 5, 5), "0.bias": (8,), "5.weight": (10, 392), "5.bias": (10,)}
    weights = {name: oracle.random(shape, seed=len(shape)) for name, shape in shapes.items()}
    x = oracle.random((2, 3, 16, 16))
    from_torch = run("A PyTorch net in Flax")["from_torch"]
    y = family.run(lambda x: from_torch(weights)(x.transpose(0, 2, 3, 1)), x)

    padded = np.pad(np.float64(x), [(0, 0), (0, 0), (2, 2), (2, 2)])
    z = np.einsum("nihwab,oiab->nohw", windows(padded, 5), weights["0.weight"])
    z = oracle.lrn(
        np.maximum(z + weights["0.bias"][:, None, None], 0), 4, alpha=2.0, axis=1, before=2
    )
    z = windows(z, 3)[:, :, ::2, ::2].max((-2, -1))
    oracle.assert_close(y, z.reshape(2, -1) @ weights["5.weight"].T + weights["5.bias"])


def test_carandini_and_heegers_equation():
    drive, weights = oracle.random((5, 4)), abs(oracle.random((4, 4), seed=1))
    sigma, g = np.float32([0.1, 0.5, 1, 2]), oracle.random((5, 4), seed=2)
    drive[0] = 0  # where a power below 1 has no finite slope
    recipe = run("Carandini and Heeger's normalization equation")["carandini_heeger"]

    def formula(drive, n, sigma):
        powers = np.maximum(np.float64(drive), 0) ** n
        return 3 * powers / (np.float64(sigma) ** n + powers @ weights)

    @jax.jit
    def step(*arguments):
        y, pullback = jax.vjp(lambda *a: recipe(*a, weights, gain=3.0), *arguments)
        return y, *pullback(g)

    for n in (0.5, 2.0, 3.7):
        y, d_drive, d_n, d_sigma = step(drive, n, sigma)
        oracle.assert_close(y, formula(drive, n, sigma))
        assert np.isfinite(d_drive).all()
        slopes = oracle.slope(lambda v: (g * formula(drive, v[0], v[1:])).sum(), [n, *sigma])
        oracle.assert_close(np.append(d_n, d_sigma), slopes)


def test_millers_divisive_normalization():
    x = np.maximum(oracle.random((2, 3, 24)), 0)
    miller = run("Miller's divisive normalization")["miller"]

    def formula(width, alpha=3.0, beta=0.6, k=1.5):
        window = np.exp(-abs(np.arange(-10, 11)) / width)
        pooled = ndimage.correlate1d(np.float64(x) ** 2, window, mode="constant") / width
        return np.float64(x) ** 2 / (k * (1 + alpha * pooled)) ** beta

    def with_slope(width):
        return jax.jvp(lambda width: miller(x, width, 3.0, 0.6, 1.5, 10), [width], [1.0])

    y, slope = family.run(with_slope, 2.5)
    oracle.assert_close(y, formula(2.5))
    oracle.assert_close(slope, (formula(2.5 + 1e-6) - formula(2.5 - 1e-6)) / 2e-6)


def test_the_normalized_laplacian_pyramid():
    band, window = oracle.random((7, 8)), abs(oracle.random((3, 5), seed=1))
    y = run("The normalized Laplacian pyramid")["normalize_band"](band[..., None], window, 0.0248)
    amplitude = signal.convolve2d(abs(np.float64(band)), window, "same")
    oracle.assert_close(y[..., 0], band / (0.0248 + amplitude))


def test_burgs_model_away_from_the_border():
    x, mixing = oracle.random((1, 7, 8, 3)), abs(oracle.random((3, 3), seed=1))
    n, sigma = np.float32([0.7, 1, 2.2]), np.float32([0.5, 1, 2])
    burg = run("Burg's model of V1")["burg"]

    def step(x, n):
        y, pullback = jax.vjp(lambda x, n: burg(jax.nn.relu(x), n, sigma, mixing), x, n)
        return y, pullback(y)

    y, grads = family.run(step, x, n)
    powers = np.maximum(np.float64(x), 0) ** n
    expected = powers / (sigma**n + ndimage.uniform_filter(powers, (1, 5, 5, 1)) @ mixing)
    oracle.assert_close(y[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2])
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.parametrize(("padding", "mode"), [("zeros", "constant"), ("edge", "nearest")])
def test_mscn(padding, mode):
    image = np.random.default_rng(0).integers(240, 256, (9, 10)).astype(np.float64)
    window = np.exp(-np.add.outer(*[np.arange(-3, 4) ** 2] * 2) / (2 * (7 / 6) ** 2))
    mean, square = (
        ndimage.correlate(v, window / window.sum(), mode=mode) for v in (image, image**2)
    )
    mscn = run("MSCN")["mscn"]
    y = family.run(lambda image: mscn(image, padding), image[..., None])
    oracle.assert_close(y[..., 0], (image - mean) / (np.sqrt(square - mean**2) + 1))


def test_jarretts_normalization_as_torch7_has_it():
    x = oracle.random((10, 11, 3))

    def blur(v):
        return ndimage.uniform_filter(np.float64(v), (9, 9, 1), mode="constant").mean(2)[..., None]

    inside = blur(np.ones(x.shape))
    centred = x - blur(x) / inside
    theirs = centred / np.maximum(np.sqrt(blur(centred**2)) / inside, 1e-4)
    y = family.run(run("Jarrett's local contrast normalization")["jarrett"], x)
    oracle.assert_close(y, theirs / np.sqrt(inside))


def test_equinox():
    names = run("Equinox")
    x, convolution = names["x"], names["model"].layers[0]
    activations = np.asarray(jax.vmap(convolution)(x), np.float64)

    def norm_pool(activations):
        y = oracle.lrn(np.maximum(activations, 0), alpha=2.0, axis=1)
        return windows(y, 3)[:, :, ::2, ::2].max((-2, -1))

    oracle.assert_close(names["y"], norm_pool(activations))
    slope = oracle.slope(lambda bias: norm_pool(activations + bias).sum(), np.zeros((8, 1, 1)))
    oracle.assert_close(names["grads"].layers[0].bias, slope, 3e-5)


@pytest.mark.slow
def test_keras(tmp_path):
    """In its own process, since Keras fixes its back end at import and needs implicit promotion."""
    code = f"""
import os, sys
sys.path.insert(0, {str(PAGE.parents[1])!r})
os.chdir(sys.argv[1])
sys.modules["tensorflow"] = None  # Keras would import it, if it is installed
{IMPORTS}
{RECIPES["Keras 3 on JAX"][0]}
np.savez("results", before=loaded.layers[0](x), after=loaded(x), loss=history["loss"])
"""
    run_python(code, tmp_path, KERAS_HOME=str(tmp_path), JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    with np.load(tmp_path / "results.npz") as results:
        expected = oracle.lrn(results["before"], 5, alpha=0.5, beta=0.5, reduction="sum")
        oracle.assert_close(results["after"], expected)
        assert results["loss"][1] < results["loss"][0]


def test_blocked_norm():
    x = oracle.random((2, 3, 10))
    y = run("cuda-convnet's blocked norm")["blocked_norm"](x, 4, 3.0, 0.6, 1.5)
    squares = x.astype(np.float64) ** 2
    sums = np.stack([squares[..., c // 4 * 4 :][..., :4].sum(-1) for c in range(10)], -1)
    oracle.assert_close(y, x * (1.5 + 3.0 / 4 * sums) ** -0.6)
