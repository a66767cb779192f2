"""A small AlexNet-style net with a choice of normalization, and its training step."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from data import Dataset, Split
from flax.training.train_state import TrainState

from lrnjax import gaussian_weights
from lrnjax.linen import DivisiveNorm, GlobalResponseNorm, LocalResponseNorm, LocalResponseNormPool

SIZE = 5
POOL: dict[str, Any] = {"window_shape": (2, 2), "strides": (2, 2), "padding": "SAME"}

# AlexNet's alpha of 1e-4 suits pixels of 0 to 255. Ours are 0 to 1, where it would do nothing.
NORMS: dict[str, nn.Module | None] = {
    "none": None,
    "lrn": LocalResponseNormPool(SIZE, alpha=1.0, use_bias=True, relu=True, **POOL),
    "learnable": LocalResponseNorm(SIZE, alpha=1.0, learnable=("alpha", "beta", "k")),
    "divisive": DivisiveNorm(gaussian_weights(SIZE, sigma=1.5), learnable=("weights",)),
    "grn": GlobalResponseNorm(),
}


class Net(nn.Module):
    """Three convolutions and two dense layers. As in AlexNet, the first two are normalized."""

    norm: str
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        stride = 2 if x.shape[1] > 16 else 1
        x = self.stage(x, 32, (5, 5), stride, "norm1")
        x = self.stage(x, 64, (3, 3), 1, "norm2")
        x = nn.relu(nn.Conv(64, (3, 3))(x))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(self.classes)(x)

    def stage(
        self, x: jax.Array, features: int, kernel: tuple[int, int], stride: int, name: str
    ) -> jax.Array:
        """Convolution, bias, ReLU, normalization and max-pool. `lrn` fuses the last four."""
        layer = NORMS[self.norm]
        is_fused = isinstance(layer, LocalResponseNormPool)
        x = nn.Conv(features, kernel, strides=stride, use_bias=not is_fused)(x)
        self.sow("intermediates", f"before_{name}", x)
        normalize = (lambda x: x) if layer is None else layer.copy(name=name)
        return normalize(x) if is_fused else nn.max_pool(normalize(nn.relu(x)), **POOL)


def initial_state(norm: str, dataset: Dataset, steps: int, seed: int) -> TrainState:
    """With one seed, every choice of `norm` starts from the same convolutions and dense layers."""
    net = Net(norm, dataset.classes)
    key = jax.random.key(seed, impl="rbg")  # compiles in a quarter of the default's time on a CPU
    params = jax.jit(net.init)(key, dataset.train.images[:1])["params"]
    params = jax.tree.map(lambda p: p.astype(float), params)  # float64 if JAX_ENABLE_X64=1
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, steps))
    return TrainState.create(apply_fn=net.apply, params=params, tx=optimizer)


def train_step(
    state: TrainState, batch: Split, axis_name: str | None = None
) -> tuple[TrainState, jax.Array]:
    """Returns the new state and the loss. Under `pmap`, `axis_name` names the devices' axis."""

    def loss_of(params: optax.Params) -> jax.Array:
        logits = state.apply_fn({"params": params}, batch.images)
        targets = nn.one_hot(batch.labels, logits.shape[-1])
        return optax.softmax_cross_entropy(logits, targets).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    if axis_name is not None:
        loss, grads = jax.lax.pmean((loss, grads), axis_name)
    return state.apply_gradients(grads=grads), loss


def accuracy(state: TrainState, split: Split, chunk: int = 500) -> float:
    starts = range(0, len(split.labels), chunk)
    predicted = np.concatenate([_predict(state, split.images[i : i + chunk]) for i in starts])
    return float(np.mean(predicted == split.labels))


@jax.jit
def _predict(state: TrainState, images: jax.Array) -> jax.Array:
    return state.apply_fn({"params": state.params}, images).argmax(-1)
