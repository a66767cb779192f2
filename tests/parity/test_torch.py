"""PyTorch's LRN and `normalize`, and timm's GlobalResponseNorm."""

import jax
import numpy as np
import pytest

import lrnjax
import lrnjax.linen
from lrnjax import conventions


def run(torch, function, x, g):
    x = torch.tensor(x, requires_grad=True)
    y = function(x)
    y.backward(torch.tensor(g))
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("shape", [(2, 9, 5), (2, 9, 6, 7), (2, 9, 3, 4, 2)])
@pytest.mark.parametrize("size", [1, 2, 4, 5, 12])
def test_local_response_norm(torch, sample, agree, shape, size):
    x, g = sample(shape)
    args = (size, 0.9, 0.6, 1.5)
    y, dx = run(torch, lambda x: torch.nn.functional.local_response_norm(x, *args), x, g)
    agree(lrnjax.local_response_norm, conventions.torch(*args, axis=1), x, g, y, dx)


def test_the_layers_defaults_channels_last(torch, sample, agree):
    x, g = sample(scale=200)  # so that the default alpha matters
    y, dx = run(torch, torch.nn.LocalResponseNorm(2), x, g)
    arrays = (np.moveaxis(v, 1, -1) for v in (x, g, y, dx))
    agree(lrnjax.local_response_norm, conventions.torch(2, axis=-1), *arrays)


@pytest.mark.parametrize("axis", [1, -1, (2, 3)])
@pytest.mark.parametrize("epsilon", [1e-12, 4.0])
def test_normalize(torch, sample, agree, axis, epsilon):
    x, g = sample()
    x[0] *= 0.1  # below the larger epsilon
    y, dx = run(torch, lambda x: torch.nn.functional.normalize(x, dim=axis, eps=epsilon), x, g)
    agree(lrnjax.l2_normalize, {"axis": axis, "epsilon": epsilon}, x, g, y, dx)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("epsilon", [None, 3.0])
def test_timm_global_response_norm(torch, timm_grn, sample, close, axis, epsilon):
    x, g = sample((2, 6, 5, 6))
    np.moveaxis(x, axis, 0)[2] = 0  # a dead channel
    gamma, beta = np.random.default_rng(1).standard_normal((2, 6), np.float32)
    theirs = timm_grn(6, channels_last=axis == -1, **({"eps": epsilon} if epsilon else {}))
    settings = {"axis": axis} | ({"epsilon": epsilon} if epsilon else {})
    layer = lrnjax.linen.GlobalResponseNorm(**settings)

    initial = layer.init(jax.random.key(0), x)["params"]
    close(initial["gamma"], theirs.weight.detach())
    close(initial["beta"], theirs.bias.detach())

    theirs.load_state_dict({"weight": torch.tensor(gamma), "bias": torch.tensor(beta)})
    y, dx = run(torch, theirs, x, g)
    for function in (
        lambda x, gamma, beta: lrnjax.global_response_norm(x, gamma, beta, **settings),
        lambda x, gamma, beta: layer.apply({"params": {"gamma": gamma, "beta": beta}}, x),
    ):
        actual, vjp = jax.vjp(function, x, gamma, beta)
        close(actual, y)
        for ours, expected in zip(vjp(g), (dx, theirs.weight.grad, theirs.bias.grad), strict=True):
            close(ours, expected)
