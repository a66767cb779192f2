"""The layers for Flax Linen. docs/layers.md describes their variables."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Generic, Literal, overload

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.op import Implementation
from lrnjax._layers import calls, settings, stored
from lrnjax._layers.types import DivisiveLearnable, Flag, Initializer, LRNLearnable, Weights
from lrnjax._math.padding import Padding
from lrnjax._ops.lrn.api import Reduction
from lrnjax._ops.pool.api import PoolPadding

__all__ = [
    "DivisiveNorm",
    "GeneralizedDivisiveNorm",
    "GlobalResponseNorm",
    "L2Normalize",
    "LocalResponseNorm",
    "LocalResponseNormPool",
]


class LocalResponseNorm(nn.Module, Generic[Flag]):
    """`y = x · (k + alpha · mean of x² over a window of size)^-beta`.

    >>> import jax, jax.numpy as jnp
    >>> x = jnp.array([3.0, 4.0])
    >>> print(LocalResponseNorm(3, alpha=3.0, beta=1.0, k=75.0).apply({}, x).round(3))
    [0.03 0.04]
    >>> layer = LocalResponseNorm(learnable=("alpha", "k"))
    >>> sorted(layer.init(jax.random.key(0), x)["params"])
    ['log_alpha', 'log_k']

    Attributes:
        size, alpha, beta, k, axis, reduction, before, cache_scale, return_scale, implementation:
            As in `lrnjax.local_response_norm`.
        learnable: Which of "alpha", "beta" and "k" to learn. Each starts at its given value,
            which must be positive, and is stored as a logarithm, in `log_alpha` and so on.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
    """

    size: Ints = 5
    _: dataclasses.KW_ONLY
    alpha: ArrayLike = 1e-4
    beta: ArrayLike = 0.75
    k: ArrayLike = 1.0
    axis: Ints = -1
    reduction: Reduction = "mean"
    before: Ints | None = None
    cache_scale: bool = True
    return_scale: Flag = False  # type: ignore[assignment]
    implementation: Implementation | None = None
    learnable: LRNLearnable = ()
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        vars(self).update(settings.for_lrn(self))
        super().__post_init__()

    @overload
    def __call__(self: LocalResponseNorm[Literal[False]], x: ArrayLike) -> jax.Array: ...
    @overload
    def __call__(
        self: LocalResponseNorm[Literal[True]], x: ArrayLike
    ) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]: ...
    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        """`y`, or `(y, scale)` with `return_scale`."""
        return calls.lrn(self, x, _logarithms(self))

    def constants(self) -> dict[str, Any]:
        """The current `alpha`, `beta` and `k`: `layer.apply(variables, method="constants")`."""
        return stored.current(self, stored.LRN_CONSTANTS, self.variables.get("params", {}))


class LocalResponseNormPool(nn.Module):
    """`y = max_pool(lrn(relu(x + bias)))` in one operator. The bias and the ReLU are optional.

    >>> import jax, jax.numpy as jnp
    >>> layer = LocalResponseNormPool(use_bias=True, relu=True)
    >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 7, 7, 8)))
    >>> y.shape, variables["params"]["bias"].shape
    ((1, 3, 3, 8), (8,))

    Attributes:
        size, relu, window_shape, strides, padding, ceil_mode, pool_first, alpha, beta, k, axis,
            reduction, before, implementation: As in `lrnjax.local_response_norm_pool`.
            `strides` defaults to 2, where that of Flax's `max_pool` defaults to 1.
        learnable: Which of "alpha", "beta" and "k" to learn, as in `LocalResponseNorm`.
        use_bias: Whether to add the variable `bias`, which has one entry for each channel. It
            takes the place of the bias of the convolution before.
        bias_init: Its initializer.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
    """

    size: int = 5
    _: dataclasses.KW_ONLY
    relu: bool = False
    window_shape: Ints = (3, 3)
    strides: Ints | None = 2
    padding: PoolPadding = "VALID"
    ceil_mode: bool = False
    pool_first: bool = False
    alpha: ArrayLike = 1e-4
    beta: ArrayLike = 0.75
    k: ArrayLike = 1.0
    axis: int = -1
    reduction: Reduction = "mean"
    before: int | None = None
    implementation: Implementation | None = None
    learnable: LRNLearnable = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        vars(self).update(settings.for_pool(self))
        settings.check_initializers(bias_init=self.bias_init)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        variables = {}
        if self.use_bias:
            shape = (calls.channels(x, "axis", self.axis),)
            variables["bias"] = self.param("bias", self.bias_init, shape, self.param_dtype)
        return calls.pool(self, x, variables | _logarithms(self))

    def constants(self) -> dict[str, Any]:
        """The current `alpha`, `beta` and `k`: `layer.apply(variables, method="constants")`."""
        return stored.current(self, stored.LRN_CONSTANTS, self.variables.get("params", {}))


class L2Normalize(nn.Module, Generic[Flag]):
    """`y = scale · x / max(‖x‖₂, epsilon)`, with the norm over `axis`. The scale is optional.

    >>> import jax, jax.numpy as jnp
    >>> x = jnp.array([3.0, 4.0])
    >>> print(L2Normalize().apply({}, x).round(3))
    [0.6 0.8]
    >>> layer = L2Normalize(use_scale=True, scale_init=nn.initializers.constant(20))  # as in SSD
    >>> print(layer.init_with_output(jax.random.key(0), x)[0].round())
    [12. 16.]

    Attributes:
        axis, epsilon, return_norm, implementation: As in `lrnjax.l2_normalize`.
        use_scale: Whether to multiply by the variable `scale`, which has one entry for each
            channel, as in SSD and ParseNet.
        scale_init: Its initializer.
        feature_axis: The channel axis, for the scale. The default is `axis`, if that is one axis.
            With `()`, all channels share one scale, of shape `()`.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
    """

    _: dataclasses.KW_ONLY
    axis: Ints = -1
    epsilon: float = 1e-12
    return_norm: Flag = False  # type: ignore[assignment]
    implementation: Implementation | None = None
    use_scale: bool = False
    scale_init: Initializer = nn.initializers.ones
    feature_axis: int | tuple[()] | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        vars(self).update(settings.for_l2(self))
        settings.check_initializers(scale_init=self.scale_init)
        super().__post_init__()

    @overload
    def __call__(self: L2Normalize[Literal[False]], x: ArrayLike) -> jax.Array: ...
    @overload
    def __call__(self: L2Normalize[Literal[True]], x: ArrayLike) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]: ...
    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        """`y`, or `(y, norm)` with `return_norm`."""
        variables = {}
        if self.use_scale:
            shape = calls.scale_shape(self, x)
            variables["scale"] = self.param("scale", self.scale_init, shape, self.param_dtype)
        return calls.l2(self, x, variables)


class DivisiveNorm(nn.Module):
    """`y = x · (k + weights ⋆ x²)^-beta`, with the correlation over `axis`.

    >>> import jax, jax.numpy as jnp, lrnjax
    >>> weights = lrnjax.gaussian_weights((5, 5), 1.5)
    >>> layer = DivisiveNorm(weights, axis=(1, 2), learnable=("weights",))
    >>> layer.init(jax.random.key(0), jnp.ones((1, 8, 8, 3)))["params"]["log_weights"].shape
    (5, 5)

    Attributes:
        weights, beta, k, axis, padding, implementation: As in `lrnjax.divisive_norm`.
        learnable: Which of "weights", "beta" and "k" to learn. Each starts at its given value,
            and is stored as a logarithm, in `log_weights` and so on. A weight of 0 has no gradient.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
    """

    weights: Weights
    _: dataclasses.KW_ONLY
    beta: ArrayLike = 0.5
    k: ArrayLike = 1.0
    axis: Ints = -1
    padding: Padding = "zeros"
    implementation: Implementation | None = None
    learnable: DivisiveLearnable = ()
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        vars(self).update(settings.for_divisive(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        return calls.divisive(self, x, _logarithms(self))

    def constants(self) -> dict[str, Any]:
        """The current `weights`, `beta` and `k`: `layer.apply(variables, method="constants")`."""
        return stored.current(self, stored.DIVISIVE_CONSTANTS, self.variables.get("params", {}))


class GlobalResponseNorm(nn.Module):
    """`y = gamma · x · G / (mean over channels of G + epsilon) + beta + x`, from ConvNeXt V2.

    `G` is the L2 norm over `spatial_axes`, which an input below rank 4 must give. The variables
    `gamma` and `beta` have one entry for each channel, and load from shape `(1, 1, 1, C)` too. They
    start at zero, so a new layer is the identity.

    >>> import jax, jax.numpy as jnp
    >>> x = jnp.ones((1, 4, 4, 3))
    >>> y, variables = GlobalResponseNorm().init_with_output(jax.random.key(0), x)
    >>> bool((y == x).all()), variables["params"]["gamma"].shape
    (True, (3,))

    Attributes:
        axis, spatial_axes, epsilon, implementation: As in `lrnjax.global_response_norm`.
        gamma_init, beta_init: The variables' initializers.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
    """

    _: dataclasses.KW_ONLY
    axis: int = -1
    spatial_axes: Ints | None = None
    epsilon: float = 1e-6
    implementation: Implementation | None = None
    gamma_init: Initializer = nn.initializers.zeros
    beta_init: Initializer = nn.initializers.zeros
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        vars(self).update(settings.for_grn(self))
        settings.check_initializers(gamma_init=self.gamma_init, beta_init=self.beta_init)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Positions where the boolean `mask`, which broadcasts to `x`, is false stay out of `G`."""
        channels = calls.channels(x, "axis", self.axis)

        def param(name: str, initializer: Initializer) -> jax.Array:
            # Flax insists on the shape that is declared, and ConvNeXt V2 stores (1, 1, 1, C).
            loaded = jnp.shape(nn.unbox(self.get_variable("params", name, 0)))
            shape = loaded if loaded and math.prod(loaded) == channels else (channels,)
            return self.param(name, initializer, shape, self.param_dtype)

        variables = {
            "gamma": param("gamma", self.gamma_init),
            "beta": param("beta", self.beta_init),
        }
        return calls.grn(self, x, variables, mask)


class GeneralizedDivisiveNorm(nn.Module):
    """`y_i = x_i / (beta_i + Σ_j gamma[..., j, i] ⋆ |x_j|^alpha)^epsilon`, or with `inverse` times.

    The variables `gamma` and `beta` are stored as square roots, which keeps them valid. They are
    those of tensorflow-compression, and with `gamma` transposed those of CompressAI.

    >>> import jax, jax.numpy as jnp
    >>> layer = GeneralizedDivisiveNorm(gamma_init=1 / 3)
    >>> print(layer.init_with_output(jax.random.key(0), jnp.array([0.0, 3.0]))[0].round(1))
    [0.  1.5]

    Attributes:
        inverse, axis, alpha, epsilon, padding: As in `lrnjax.generalized_divisive_norm`. Both
            `alpha` and `epsilon` are exponents: 1 and 1 give `tfc.GDN()` and CompressAI's `GDN1`.
        kernel_size: The shape of the window of `gamma`, as in Flax's `Conv`. `()` is no window.
        depthwise: Whether the window normalizes each channel by itself alone.
        beta_min: The lower bound of `beta`, which starts at 1.
        gamma_init: A number: `gamma` starts as this times the identity, at the window's centre.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
    """

    inverse: bool = False
    _: dataclasses.KW_ONLY
    axis: int = -1
    beta_min: float = 1e-6
    gamma_init: float = 0.1
    alpha: ArrayLike = 2.0
    epsilon: ArrayLike = 0.5
    kernel_size: Ints = ()
    depthwise: bool = False
    padding: Padding = "zeros"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        vars(self).update(settings.for_gdn(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        channels = calls.channels(x, "axis", self.axis)

        def param(name: str) -> jax.Array:
            return self.param(name, lambda key: stored.gdn_variables(self, channels)[name])

        variables = {"gamma": param("gamma"), "beta": param("beta")}
        return calls.gdn(self, x, variables)

    def constants(self) -> dict[str, jax.Array]:
        """The formula's `gamma` and `beta`: `layer.apply(variables, method="constants")`."""
        return stored.gdn_constants(self, self.variables["params"])


def _logarithms(
    layer: LocalResponseNorm[Any] | LocalResponseNormPool | DivisiveNorm,
) -> dict[str, jax.Array]:
    """Declares a variable for each learnable constant."""

    def param(name: str) -> jax.Array:
        start = getattr(layer, name)
        return layer.param(f"log_{name}", lambda key: stored.logarithm(start, layer.param_dtype))

    return {f"log_{name}": param(name) for name in layer.learnable}
