"""Takes a training step with an installed lrnjax, which must run on the implementation named."""

import importlib.metadata
import sys

import flax.linen as nn
import jax

import lrnjax.linen
import lrnjax.nnx

expected = sys.argv[1]
assert "site-packages" in lrnjax.__file__, lrnjax.__file__
assert lrnjax.__version__ == importlib.metadata.version("lrnjax"), lrnjax.__version__

x = jax.random.normal(jax.random.key(0), (8, 6, 6, 16))
choice = lrnjax.choose_implementation(x)
assert choice.name == expected, choice

layer = lrnjax.linen.LocalResponseNorm(alpha=1.0)
assert (lrnjax.nnx.LocalResponseNorm(alpha=1.0)(x) == layer.apply({}, x)).all()

net = nn.Sequential([nn.Conv(16, (3, 3)), layer])
params = net.init(jax.random.key(1), x)
step = jax.jit(jax.value_and_grad(lambda params: ((net.apply(params, x) - x) ** 2).mean()))
assert ("lrnjax_native" in step.lower(params).as_text()) == (expected == "native")

before, grads = step(params)
after, _ = step(jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
assert after < before, (before, after)
print(f"{choice}: the loss went from {before:.4f} to {after:.4f}")
