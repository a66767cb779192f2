"""The layers for Flax Linen.

Each takes its function's arguments as fields, and two more:

- `dtype`: the type of the result, by default that of the function's result. Sums are at least
  float32 whatever it is.
- `param_dtype`: the type of the variables, if there are any.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from lrnjax import _layers
from lrnjax._layers import gaussian_weights

__all__ = [
    "DivisiveNorm",
    "GlobalResponseNorm",
    "L2Normalize",
    "LocalResponseNorm",
    "gaussian_weights",
]


class _Module(_layers.Layer, nn.Module, kw_only=True):
    def __post_init__(self) -> None:
        self._check_settings()
        super().__post_init__()

    @nn.nowrap
    def _params(self, initial: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: self.param(name, _constant(value)) for name, value in initial.items()}


def _constant(value: jax.Array) -> Callable[[jax.Array], jax.Array]:
    return lambda key: value


class LocalResponseNorm(_layers.LocalResponseNorm, _Module, kw_only=True):
    """`y = x · (k + alpha · mean of x² over a window of size)^-beta`.

    >>> import jax, jax.numpy as jnp
    >>> x = jnp.array([3.0, 4.0])
    >>> print(LocalResponseNorm(3, alpha=3.0, beta=1.0, k=75.0).apply({}, x).round(3))
    [0.03 0.04]
    >>> layer = LocalResponseNorm(learnable=("alpha", "k"))
    >>> sorted(layer.init(jax.random.key(0), x)["params"])
    ['log_alpha', 'log_k']

    Takes the arguments of `lrnjax.local_response_norm`, `dtype`, `param_dtype`, and:

    Attributes:
        learnable: Which of "alpha", "beta" and "k" to learn. Each starts at its given value,
            which must be positive, and is stored as a logarithm, in `log_alpha` and so on.
    """

    @nn.compact
    def __call__(self, x: ArrayLike) -> _layers.Result:
        return self._apply(x, self._params(self._initial_variables()))

    def constants(self) -> dict[str, Any]:
        """`alpha`, `beta` and `k` as they are now: `layer.apply(variables, method="constants")`."""
        return self._constants(self.variables.get("params", {}))


class L2Normalize(_layers.L2Normalize, _Module, kw_only=True):
    """`y = x / max(‖x‖₂, epsilon)`, with the norm over `axis`.

    >>> import jax.numpy as jnp
    >>> print(L2Normalize().apply({}, jnp.array([3.0, 4.0])).round(3))
    [0.6 0.8]

    Takes the arguments of `lrnjax.l2_normalize`, and `dtype`. It has no variables.
    """

    def __call__(self, x: ArrayLike) -> _layers.Result:
        return self._apply(x, {})


class DivisiveNorm(_layers.DivisiveNorm, _Module, kw_only=True):
    """`y = x · (k + weights ⋆ x²)^-beta`, with the correlation over `axis`.

    >>> import jax, jax.numpy as jnp
    >>> layer = DivisiveNorm(gaussian_weights((5, 5), 1.5), axis=(1, 2), learnable=("weights",))
    >>> layer.init(jax.random.key(0), jnp.ones((1, 8, 8, 3)))["params"]["log_weights"].shape
    (5, 5)

    Takes the arguments of `lrnjax.divisive_norm`, `dtype`, `param_dtype`, and:

    Attributes:
        learnable: Which of "weights", "beta" and "k" to learn. Each starts at its given value,
            and is stored as a logarithm, in `log_weights` and so on. A weight of 0 stays 0.
    """

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._apply(x, self._params(self._initial_variables()))

    def constants(self) -> dict[str, Any]:
        """`weights`, `beta` and `k` now: `layer.apply(variables, method="constants")`."""
        return self._constants(self.variables.get("params", {}))


class GlobalResponseNorm(_layers.GlobalResponseNorm, _Module, kw_only=True):
    """`y = gamma · x · G / (mean over channels of G + epsilon) + beta + x`, from ConvNeXt V2.

    `G` is the L2 norm over `spatial_axes`. The variables `gamma` and `beta` have one entry for
    each channel and start at zero, so a new layer is the identity.

    >>> import jax, jax.numpy as jnp
    >>> x = jnp.ones((1, 4, 4, 3))
    >>> y, variables = GlobalResponseNorm().init_with_output(jax.random.key(0), x)
    >>> bool((y == x).all()), variables["params"]["gamma"].shape
    (True, (3,))

    Takes the keyword arguments of `lrnjax.global_response_norm`, `dtype` and `param_dtype`.
    """

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._apply(x, self._params(self._initial_variables(self._channels(x))))
