"""The GDN layer with CompressAI's variables, at and beyond their bounds too."""

import jax
import numpy as np
import pytest

import lrnjax
from tests.parity.test_compressai import CHANNELS, EXPONENTS


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("name", EXPONENTS)
def test_the_layer(torch, compressai_gdn, sample, close, name, inverse, trained):
    x, g = sample((2, CHANNELS, 6, 7))
    settings = {"inverse": inverse, "beta_min": 0.25, "gamma_init": 0.3}
    theirs = getattr(compressai_gdn, name)(CHANNELS, **settings)
    ours = lrnjax.linen.GeneralizedDivisiveNorm(axis=1, **settings, **EXPONENTS[name])
    if trained:  # about half of the variables are then below their bounds
        rng = np.random.default_rng(1)
        theirs.gamma.data = torch.tensor(rng.standard_normal((CHANNELS, CHANNELS), np.float32))
        theirs.beta.data = torch.linspace(-1, 2, CHANNELS)
    params = {"gamma": theirs.gamma.detach().numpy().T, "beta": theirs.beta.detach().numpy()}
    if not trained:
        jax.tree.map(close, ours.init(jax.random.key(0), x)["params"], params)

    their_x = torch.tensor(x, requires_grad=True)
    their_y = theirs(their_x)
    their_y.backward(torch.tensor(g))
    y, pullback = jax.vjp(lambda params, x: ours.apply({"params": params}, x), params, x)
    close(y, their_y.detach())
    expected = {"gamma": theirs.gamma.grad.T, "beta": theirs.beta.grad}, their_x.grad
    jax.tree.map(close, pullback(g), expected)
    if trained:
        below = np.asarray(expected[0]["gamma"])[params["gamma"] < 0]
        assert (below == 0).any() and (below < 0).any()
