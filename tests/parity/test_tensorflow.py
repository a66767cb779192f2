"""TensorFlow's LRN and `l2_normalize`."""

import pytest

import lrnjax
from lrnjax import conventions


def run(tf, function, x, g):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y.numpy(), tape.gradient(y, x, tf.constant(g)).numpy()


@pytest.mark.parametrize("args", [(), (0, 1.5, 0.9, 0.6), (2, 1.5, 0.9, 0.75), (20, 2.0, 0.9, 1.0)])
def test_local_response_normalization(tensorflow, sample, agree, args):
    x, g = sample((2, 3, 4, 16))
    y, dx = run(tensorflow, lambda x: tensorflow.nn.local_response_normalization(x, *args), x, g)
    agree(lrnjax.local_response_norm, conventions.tensorflow(*args), x, g, y, dx)


@pytest.mark.parametrize("axis", [1, -1, (1, 2)])
@pytest.mark.parametrize("epsilon", [1e-12, 16.0])
def test_l2_normalize_bounds_the_squared_norm(tensorflow, sample, agree, axis, epsilon):
    x, g = sample()
    x[0] *= 0.1  # below the larger epsilon
    y, dx = run(tensorflow, lambda x: tensorflow.math.l2_normalize(x, axis, epsilon), x, g)
    agree(lrnjax.l2_normalize, {"axis": axis, "epsilon": epsilon**0.5}, x, g, y, dx)
