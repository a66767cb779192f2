"""Runs docs/recipes.md, and holds each recipe to its definition."""

import pathlib
import re

import jax
import numpy as np

from tests import oracle
from tests.support import run_python

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "recipes.md"
RECIPES = dict(
    re.findall(r"^## ([^\n]+).*?^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.S | re.M)
)


def run(title):
    names = {}
    exec(RECIPES[title], names)
    return names


def test_every_recipe_has_a_test():
    assert len(RECIPES) == PAGE.read_text("utf-8").count("```python") == 4


def test_equinox():
    names = run("Equinox")
    x, convolution = names["x"], names["model"].layers[0]
    activations = np.asarray(jax.vmap(convolution)(x), np.float64)

    def block(activations):
        y = oracle.lrn(np.maximum(activations, 0), alpha=2.0, axis=1)
        windows = np.lib.stride_tricks.sliding_window_view(y, (3, 3), (2, 3))
        return windows[:, :, ::2, ::2].max((-2, -1))

    oracle.assert_close(names["y"], block(activations))
    slope = oracle.slope(lambda bias: block(activations + bias).sum(), np.zeros((8, 1, 1)))
    oracle.assert_close(names["grads"].layers[0].bias, slope, 3e-5)


def test_keras(tmp_path):
    """In its own process, since Keras fixes its back end at import and needs implicit promotion."""
    code = f"""
import os, sys
os.chdir(sys.argv[1])
sys.modules["tensorflow"] = None  # Keras would import it, if it is installed
{RECIPES["Keras 3 on JAX"]}
np.savez("results", before=loaded.layers[0](x), after=loaded(x), loss=history["loss"])
"""
    run_python(code, tmp_path, KERAS_HOME=str(tmp_path), PYTHONPATH=str(PAGE.parents[1]))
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


def test_pixel_norm():
    x = oracle.random((2, 3, 10)) * np.float32([[1], [1e-4], [0]])
    y = run("PixelNorm")["pixel_norm"].apply({}, x)
    oracle.assert_close(
        y, x / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + 1e-8)
    )
