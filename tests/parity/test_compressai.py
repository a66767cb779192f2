"""CompressAI's GDN and GDN1."""

import functools

import jax
import numpy as np
import pytest

import lrnjax

CHANNELS = 9
EXPONENTS = {"GDN": {}, "GDN1": {"alpha": 1, "epsilon": 1}}


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", EXPONENTS)
def test_the_function(torch, compressai_gdn, sample, close, name, inverse):
    x, g = sample((2, CHANNELS, 6, 7))
    rng = np.random.default_rng(1)
    theirs = getattr(compressai_gdn, name)(CHANNELS, inverse=inverse)
    # Without its bounds, the layer's variables are the formula's gamma and beta.
    theirs.gamma_reparam = theirs.beta_reparam = torch.nn.Identity()
    gamma, beta = rng.random((CHANNELS, CHANNELS), np.float32), rng.random(CHANNELS, np.float32)
    theirs.load_state_dict({"gamma": torch.tensor(gamma.T), "beta": torch.tensor(beta)})
    their_x = torch.tensor(x, requires_grad=True)
    their_y = theirs(their_x)
    their_y.backward(torch.tensor(g))

    settings = {"inverse": inverse, "axis": 1, **EXPONENTS[name]}
    function = functools.partial(lrnjax.generalized_divisive_norm, **settings)
    y, pullback = jax.vjp(function, x, gamma, beta)
    close(y, their_y.detach())
    expected = their_x.grad, theirs.gamma.grad.T, theirs.beta.grad
    for ours, grad in zip(pullback(g), expected, strict=True):
        close(ours, grad)
