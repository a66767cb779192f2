"""The oracles' gradients are the slopes of their own values, and the comparisons can fail."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests import oracle

X = oracle.random((2, 4, 3, 3))
VECTOR = oracle.random(3, seed=2)
CONSTANTS = {"alpha": 2.0, "beta": 0.6, "k": 1.5}
WEIGHTED = {"weights": abs(oracle.random((2, 9), seed=3)), "beta": 0.6, "k": 1.5}
POOLING = {"size": 2, "relu": True, "window_shape": (2, 2), "strides": (1, 2), "padding": "SAME"}
MASK = oracle.random((2, 4, 3, 1), seed=4) > -0.5


@pytest.mark.parametrize(
    ("step", "parameters", "settings"),
    [
        (oracle.lrn_step, CONSTANTS, {"size": (4, 2), "axis": (1, 3), "before": (2, 0)}),
        (oracle.lrn_step, CONSTANTS, {"reduction": "sum"}),
        *(
            (oracle.divisive_step, WEIGHTED, {"axis": (3, 1), "padding": padding})
            for padding in ("zeros", "wrap", "reflect", "edge", "symmetric")
        ),
        (oracle.lrn_pool_step, CONSTANTS | {"bias": VECTOR}, POOLING),
        (oracle.lrn_pool_step, CONSTANTS | {"bias": VECTOR}, POOLING | {"pool_first": True}),
        (oracle.l2_step, {}, {"axis": (1, 3), "epsilon": 3.0}),
        (oracle.grn_step, {"gamma": VECTOR, "beta": VECTOR}, {"mask": MASK, "epsilon": 2}),
    ],
)
def test_every_gradient_is_a_slope(step, parameters, settings):
    point = {"x": X} | parameters
    g = oracle.random(X.shape, seed=1)
    if step is oracle.lrn_pool_step:
        g = g[:, :, :2]

    def loss(name, value):
        return (step(g=g, **point | {name: value}, **settings)[0] * g).sum()

    gradients = step(g=g, **point, **settings)[1]
    assert gradients.keys() == point.keys()
    for name, gradient in gradients.items():
        slope = oracle.slope(functools.partial(loss, name), point[name])
        np.testing.assert_allclose(gradient, slope, atol=1e-7, rtol=0)


def test_a_small_element_that_is_wrong_fails_only_the_elementwise_check():
    actual, expected = np.float32([1e4, 1.001e-4]), [1e4, 1e-4]
    oracle.assert_close(actual, expected)
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        oracle.assert_each_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.float32([1, 1.00001]), [1, 1]),
        (np.float32([1, np.nan]), [1, 1]),
        (np.float32([1, 1]), [1, np.nan]),
        (np.float32([1, -np.inf]), [1, np.inf]),
        (np.float32(1.00001), 1),
        (np.array([1, 1.0078125], jnp.bfloat16), [1, 1]),
    ],
)
def test_a_wrong_result_fails(actual, expected):
    with pytest.raises(AssertionError):
        oracle.assert_close(actual, expected)


def test_the_pools_winners_and_ties_are_those_of_whole_windows():
    x = np.round(4 * oracle.random((3, 9, 8, 2), np.float64))
    windows = sliding_window_view(x, (3, 2), (1, 2))[:, ::2].reshape(3, 4, 7, 2, 6)
    indices = sliding_window_view(np.arange(x.size).reshape(x.shape), (3, 2), (1, 2))[:, ::2]
    first = np.take_along_axis(indices.reshape(windows.shape), windows.argmax(-1)[..., None], -1)
    _, source = oracle.max_pool(x, 1, (3, 2), (2, 1), "VALID", False)
    np.testing.assert_array_equal(source, first[..., 0])

    second, top = np.moveaxis(np.sort(windows)[..., -2:], -1, 0)
    clear = oracle.has_clear_winner(0.3, x, alpha=0, window_shape=(3, 2), strides=(2, 1))
    np.testing.assert_array_equal(clear, second <= top - 0.3 * abs(top))
