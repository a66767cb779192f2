"""The layers for Flax NNX, with the same settings and variables as those in `lrnjax.linen`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from lrnjax._core import checks
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.op import Implementation
from lrnjax._layers import calls, settings, stored
from lrnjax._layers.nnx_base import Layer, check_num_features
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


@dataclasses.dataclass(eq=False, repr=False)
class LocalResponseNorm(Layer, Generic[Flag]):
    """`y = x · (k + alpha · mean of x² over a window of size)^-beta`.

    >>> import jax.numpy as jnp
    >>> layer = LocalResponseNorm(3, alpha=3.0, beta=1.0, k=75.0, learnable=("alpha", "k"))
    >>> print(layer(jnp.array([3.0, 4.0])).round(3))
    [0.03 0.04]
    >>> sorted(nnx.state(layer))
    ['log_alpha', 'log_k']
    >>> layer.log_k[...] = jnp.log(2.0)
    >>> print(f"{layer.k:.3f}")
    2.000

    Args:
        size, alpha, beta, k, axis, reduction, before, cache_scale, return_scale, implementation:
            As in `lrnjax.local_response_norm`.
        learnable: Which of "alpha", "beta" and "k" to learn. Each starts at its given value,
            which must be positive, and is stored as a logarithm, in `log_alpha` and so on.
            The attribute `alpha` then reads the current value, and cannot be assigned.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
        rngs: Accepted as by Flax's own layers, and unused.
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
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    if TYPE_CHECKING:  # each exists if `learnable` names it
        log_alpha: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_beta: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_k: nnx.Param[jax.Array] = dataclasses.field(init=False)

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        self._set(settings.for_lrn(self), stored.LRN_CONSTANTS)

    @overload
    def __call__(self: LocalResponseNorm[Literal[False]], x: ArrayLike) -> jax.Array: ...
    @overload
    def __call__(
        self: LocalResponseNorm[Literal[True]], x: ArrayLike
    ) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]: ...
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        """`y`, or `(y, scale)` with `return_scale`."""
        return calls.lrn(self, x, self._values())

    def constants(self) -> dict[str, Any]:
        """The current `alpha`, `beta` and `k`."""
        return stored.current(self, stored.LRN_CONSTANTS, self._values())


@dataclasses.dataclass(eq=False, repr=False)
class LocalResponseNormPool(Layer):
    """`y = max_pool(lrn(relu(x + bias)))` in one operator. The bias and the ReLU are optional.

    >>> import jax.numpy as jnp
    >>> layer = LocalResponseNormPool(use_bias=True, num_features=8, relu=True)
    >>> layer(jnp.ones((1, 7, 7, 8))).shape, layer.bias.shape
    ((1, 3, 3, 8), (8,))

    Args:
        size, relu, window_shape, strides, padding, ceil_mode, pool_first, alpha, beta, k, axis,
            reduction, before, implementation: As in `lrnjax.local_response_norm_pool`.
            `strides` defaults to 2, where that of Flax's `max_pool` defaults to 1.
        learnable: Which of "alpha", "beta" and "k" to learn, as in `LocalResponseNorm`.
        use_bias: Whether to add the variable `bias`, which has one entry for each channel. It
            takes the place of the bias of the convolution before.
        bias_init: Its initializer.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
        num_features: The number of channels, which `use_bias` needs.
        rngs: Needed only by a random initializer.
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
    bias_init: dataclasses.InitVar[Initializer] = nnx.initializers.zeros
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    num_features: int | None = None
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    if TYPE_CHECKING:  # each exists with `use_bias`, or if `learnable` names it
        bias: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_alpha: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_beta: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_k: nnx.Param[jax.Array] = dataclasses.field(init=False)

    def __post_init__(self, bias_init: Initializer, rngs: nnx.Rngs | None) -> None:
        self._set(settings.for_pool(self), stored.LRN_CONSTANTS)
        settings.check_initializers(bias_init=bias_init)
        self.num_features = check_num_features(self.num_features, use_bias=self.use_bias)
        if self.use_bias:
            self.bias = self._initialize("bias_init", bias_init, (self.num_features,), rngs)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return calls.pool(self, x, self._values())

    def constants(self) -> dict[str, Any]:
        """The current `alpha`, `beta` and `k`."""
        return stored.current(self, stored.LRN_CONSTANTS, self._values())


@dataclasses.dataclass(eq=False, repr=False)
class L2Normalize(Layer, Generic[Flag]):
    """`y = scale · x / max(‖x‖₂, epsilon)`, with the norm over `axis`. The scale is optional.

    >>> import jax.numpy as jnp
    >>> x = jnp.array([3.0, 4.0])
    >>> print(L2Normalize()(x).round(3))
    [0.6 0.8]
    >>> layer = L2Normalize(2, use_scale=True, scale_init=nnx.initializers.constant(20))  # SSD's
    >>> print(layer(x).round())
    [12. 16.]

    Args:
        num_features: The number of channels, which a scale for each of them needs.
        axis, epsilon, return_norm, implementation: As in `lrnjax.l2_normalize`.
        use_scale: Whether to multiply by the variable `scale`, which has one entry for each
            channel, as in SSD and ParseNet.
        scale_init: Its initializer.
        feature_axis: The channel axis, for the scale. The default is `axis`, if that is one axis.
            With `()`, all channels share one scale, of shape `()`.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
        rngs: Needed only by a random initializer.
    """

    num_features: int | None = None
    _: dataclasses.KW_ONLY
    axis: Ints = -1
    epsilon: float = 1e-12
    return_norm: Flag = False  # type: ignore[assignment]
    implementation: Implementation | None = None
    use_scale: bool = False
    scale_init: dataclasses.InitVar[Initializer] = nnx.initializers.ones
    feature_axis: int | tuple[()] | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    if TYPE_CHECKING:  # it exists with `use_scale`
        scale: nnx.Param[jax.Array] = dataclasses.field(init=False)

    def __post_init__(self, scale_init: Initializer, rngs: nnx.Rngs | None) -> None:
        self._set(settings.for_l2(self))
        settings.check_initializers(scale_init=scale_init)
        per_channel = self.use_scale and self.feature_axis != ()
        self.num_features = check_num_features(self.num_features, use_scale=per_channel)
        if self.use_scale:
            shape = (self.num_features,) if per_channel else ()
            self.scale = self._initialize("scale_init", scale_init, shape, rngs)

    @overload
    def __call__(self: L2Normalize[Literal[False]], x: ArrayLike) -> jax.Array: ...
    @overload
    def __call__(self: L2Normalize[Literal[True]], x: ArrayLike) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]: ...
    def __call__(self, x: ArrayLike) -> jax.Array | tuple[jax.Array, jax.Array]:
        """`y`, or `(y, norm)` with `return_norm`."""
        return calls.l2(self, x, self._values())


@dataclasses.dataclass(eq=False, repr=False)
class DivisiveNorm(Layer):
    """`y = x · (k + weights ⋆ x²)^-beta`, with the correlation over `axis`.

    >>> import lrnjax
    >>> weights = lrnjax.gaussian_weights((5, 5), 1.5)
    >>> layer = DivisiveNorm(weights, axis=(1, 2), learnable=("weights",))
    >>> layer.log_weights.shape
    (5, 5)

    Args:
        weights, beta, k, axis, padding, implementation: As in `lrnjax.divisive_norm`.
        learnable: Which of "weights", "beta" and "k" to learn. Each starts at its given value,
            and is stored as a logarithm, in `log_weights` and so on. A weight of 0 has no gradient.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
        rngs: Accepted as by Flax's own layers, and unused.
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
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    if TYPE_CHECKING:  # each exists if `learnable` names it
        log_weights: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_beta: nnx.Param[jax.Array] = dataclasses.field(init=False)
        log_k: nnx.Param[jax.Array] = dataclasses.field(init=False)

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        self._set(settings.for_divisive(self), stored.DIVISIVE_CONSTANTS)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return calls.divisive(self, x, self._values())

    def constants(self) -> dict[str, Any]:
        """The current `weights`, `beta` and `k`."""
        return stored.current(self, stored.DIVISIVE_CONSTANTS, self._values())


@dataclasses.dataclass(eq=False, repr=False)
class GlobalResponseNorm(Layer):
    """`y = gamma · x · G / (mean over channels of G + epsilon) + beta + x`, from ConvNeXt V2.

    `G` is the L2 norm over `spatial_axes`, which an input below rank 4 must give. The variables
    `gamma` and `beta` have one entry for each channel, and load from shape `(1, 1, 1, C)` too. They
    start at zero, so a new layer is the identity.

    >>> import jax.numpy as jnp
    >>> layer, x = GlobalResponseNorm(3), jnp.ones((1, 4, 4, 3))
    >>> bool((layer(x) == x).all()), layer.gamma.shape
    (True, (3,))

    Args:
        num_features: The number of channels.
        axis, spatial_axes, epsilon, implementation: As in `lrnjax.global_response_norm`.
        gamma_init, beta_init: The variables' initializers.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
        rngs: Needed only by a random initializer.
    """

    num_features: int
    _: dataclasses.KW_ONLY
    axis: int = -1
    spatial_axes: Ints | None = None
    epsilon: float = 1e-6
    implementation: Implementation | None = None
    gamma_init: dataclasses.InitVar[Initializer] = nnx.initializers.zeros
    beta_init: dataclasses.InitVar[Initializer] = nnx.initializers.zeros
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __post_init__(
        self, gamma_init: Initializer, beta_init: Initializer, rngs: nnx.Rngs | None
    ) -> None:
        self._set(settings.for_grn(self))
        settings.check_initializers(gamma_init=gamma_init, beta_init=beta_init)
        self.num_features = checks.integer("num_features", self.num_features, minimum=0)
        self.gamma = self._initialize("gamma_init", gamma_init, (self.num_features,), rngs)
        self.beta = self._initialize("beta_init", beta_init, (self.num_features,), rngs)

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Positions where the boolean `mask`, which broadcasts to `x`, is false stay out of `G`."""
        return calls.grn(self, x, self._values(), mask)


@dataclasses.dataclass(eq=False, repr=False)
class GeneralizedDivisiveNorm(Layer):
    """`y_i = x_i / (beta_i + Σ_j gamma[..., j, i] ⋆ |x_j|^alpha)^epsilon`, or with `inverse` times.

    The variables `gamma` and `beta` are stored as square roots, which keeps them valid. They are
    those of tensorflow-compression, and with `gamma` transposed those of CompressAI.

    >>> import jax.numpy as jnp
    >>> print(GeneralizedDivisiveNorm(2, gamma_init=1 / 3)(jnp.array([0.0, 3.0])).round(1))
    [0.  1.5]

    Args:
        num_features: The number of channels.
        inverse, axis, alpha, epsilon, padding: As in `lrnjax.generalized_divisive_norm`. Both
            `alpha` and `epsilon` are exponents: 1 and 1 give `tfc.GDN()` and CompressAI's `GDN1`.
        kernel_size: The shape of the window of `gamma`, as in Flax's `Conv`. `()` is no window.
        depthwise: Whether the window normalizes each channel by itself alone.
        beta_min: The lower bound of `beta`, which starts at 1.
        gamma_init: A number: `gamma` starts as this times the identity, at the window's centre.
        dtype: The result's type, by default the input's. Sums are at least float32.
        param_dtype: The variables' type.
        rngs: Accepted as by Flax's own layers, and unused.
    """

    num_features: int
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
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        self._set(settings.for_gdn(self), ("alpha", "epsilon"))
        self.num_features = checks.integer("num_features", self.num_features, minimum=0)
        start = stored.gdn_variables(self, self.num_features)
        self.gamma = nnx.Param(start["gamma"])
        self.beta = nnx.Param(start["beta"])

    def __call__(self, x: ArrayLike) -> jax.Array:
        return calls.gdn(self, x, self._values())

    def constants(self) -> dict[str, jax.Array]:
        """The formula's `gamma` and `beta`. The attributes hold their square roots."""
        return stored.gdn_constants(self, self._values())
