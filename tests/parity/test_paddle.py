"""Paddle's legacy `lrn` op, which runs its phi kernels, and its functional LRN."""

import itertools

import pytest

import lrnjax
from lrnjax import conventions


def lrn_op(paddle, x, attributes):
    return paddle._legacy_C_ops.lrn(x, *itertools.chain(*attributes.items()))


def gradient(paddle, y, x, g):
    return paddle.grad(y, x, paddle.to_tensor(g))[0].numpy()


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"n": 5, "k": 1.5, "alpha": 0.3, "beta": 0.6, "data_format": "NCHW"},
        {"n": 3, "k": 1.5, "alpha": 0.3, "beta": 0.75, "data_format": "NHWC"},
        {"n": 11, "k": 1.5, "alpha": 0.3, "beta": 0.5, "data_format": "AnyLayout"},
    ],
    ids=str,
)
def test_lrn_op(paddle, sample, agree, close, attributes):
    x, g = sample(scale=1 if attributes else 100)  # so that the default alpha matters
    tensor = paddle.to_tensor(x, stop_gradient=False)
    out, mid_out = lrn_op(paddle, tensor, attributes)
    dx = gradient(paddle, out, tensor, g)
    settings = conventions.paddle(**{"data_format": "NCHW"} | attributes)
    agree(lrnjax.local_response_norm, settings, x, g, out.numpy(), dx)
    close(lrnjax.local_response_norm(x, **settings, return_scale=True)[1], mid_out.numpy())
    close(lrnjax.local_response_norm_grad(x, g, scale=mid_out.numpy(), **settings), dx)


@pytest.mark.parametrize(
    ("name", "value"), {"n": 4, "k": -1.0, "alpha": -1.0, "beta": -1.0}.items()
)
def test_both_refuse(paddle, sample, name, value):
    with pytest.raises(ValueError, match=rf"Argument\({name}\)"):
        lrn_op(paddle, paddle.to_tensor(sample()[0]), {name: value})
    with pytest.raises(ValueError, match=f"^{name} must"):
        conventions.paddle(**{name: value}, axis=1)


@pytest.mark.parametrize("data_format", ["NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC"])
@pytest.mark.parametrize("args", [(5,), (4, 0.9, 0.6, 1.5)])
def test_functional(paddle, sample, agree, data_format, args):
    x, g = sample((2, 9, 6, 7, 5)[: len(data_format)], scale=200 if len(args) == 1 else 2)
    tensor = paddle.to_tensor(x, stop_gradient=False)
    y = paddle.nn.functional.local_response_norm(tensor, *args, data_format=data_format)
    settings = conventions.paddle_functional(*args, data_format=data_format)
    agree(lrnjax.local_response_norm, settings, x, g, y.numpy(), gradient(paddle, y, tensor, g))
