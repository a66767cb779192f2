"""A user's program, for the type checker only:

    python -m mypy --strict --follow-imports=silent tests/typing/user.py

Each wrong call carries the error that it must raise. `--strict` fails if one does not.
"""

from typing import assert_type

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import lrnjax
from lrnjax import conventions

Pair = tuple[jax.Array, jax.Array]

# The README's snippet.

x = jax.random.normal(jax.random.key(0), (8, 27, 27, 96))
y = lrnjax.local_response_norm(x, size=5, alpha=1e-4, beta=0.75, k=1.0)
y = lrnjax.local_response_norm(x, **lrnjax.conventions.torch(5, axis=-1))  # PyTorch's numbers

# One layer for a ReLU, LRN and a 3x3 max-pool of stride 2. Also in lrnjax.nnx.
model = nn.Sequential([nn.Conv(96, (5, 5)), lrnjax.linen.LocalResponseNormPool(5, relu=True)])
y, variables = model.init_with_output(jax.random.key(1), x)

# A trained net, from your own file. Images are RGB, from 0 to 255.
net = lrnjax.models.GoogLeNet.from_onnx("googlenet.onnx")
logits = net(255 * jax.random.uniform(jax.random.key(2), (1, 224, 224, 3)))


def functions(x: jax.Array, param: nnx.Param[jax.Array], flag: bool) -> None:
    assert_type(lrnjax.local_response_norm(x, 5, alpha=param, implementation="xla"), jax.Array)
    assert_type(lrnjax.local_response_norm(np.ones(3), return_scale=True), Pair)
    assert_type(lrnjax.local_response_norm(x, return_scale=flag), jax.Array | Pair)
    assert_type(lrnjax.local_response_norm_grad(x, x, (3, 3), axis=(1, 2)), jax.Array)
    assert_type(lrnjax.local_response_norm_pool(x, bias=param, relu=True), jax.Array)
    assert_type(lrnjax.l2_normalize(x), jax.Array)
    assert_type(lrnjax.l2_normalize(x, return_norm=True), Pair)
    assert_type(lrnjax.gaussian_weights((5, 5), 1.5), np.ndarray)
    assert_type(lrnjax.divisive_norm(x, lrnjax.gaussian_weights(5, x), padding="wrap"), jax.Array)
    assert_type(lrnjax.global_response_norm(x, param, param, mask=x > 0), jax.Array)
    assert_type(lrnjax.generalized_divisive_norm(x, x, x, inverse=True), jax.Array)
    assert_type(lrnjax.generalized_divisive_norm(x, x, 1.0, alpha=param, padding="edge"), jax.Array)
    assert_type(lrnjax.local_contrast_norm(x, (7, 5), sigma=(param, 1.0), k=1), jax.Array)
    with lrnjax.prefer_implementation("plain"):
        assert_type(lrnjax.choose_implementation(x).reason, str)
    assert_type(lrnjax.choose_implementation(x, param, function="divisive_norm").name, str)
    assert_type(lrnjax.local_response_norm_pool(x, window_shape=3), jax.Array)

    lrnjax.local_response_norn(x)  # type: ignore[attr-defined]
    lrnjax.local_response_norm(x, reduction="avg")  # type: ignore[call-overload]
    lrnjax.local_response_norm(x, 5.0)  # type: ignore[call-overload]
    lrnjax.l2_normalize(x, implementation="cuda")  # type: ignore[call-overload]
    lrnjax.l2_normalize(x, return_norm=True).sum()  # type: ignore[attr-defined]
    lrnjax.divisive_norm(x, x, padding="circular")  # type: ignore[arg-type]
    lrnjax.local_contrast_norm(x, variance="sample")  # type: ignore[arg-type]
    lrnjax.prefer_implementation("fast")  # type: ignore[arg-type]


def models(images: jax.Array, rngs: nnx.Rngs) -> None:
    net = lrnjax.models.AlexNet(num_classes=10, rngs=rngs)
    assert_type(net(images), jax.Array)
    assert_type(net.activations(images, net.layer_names), dict[str, jax.Array])
    assert_type(lrnjax.models.CaffeNet.from_onnx("caffenet.onnx"), lrnjax.models.CaffeNet)

    lrnjax.models.GoogLeNet(num_classes=10)  # type: ignore[call-arg]


def porting(x: jax.Array) -> None:
    settings = conventions.torch(5, axis=-1)
    assert_type(settings["alpha"], float)
    assert_type(lrnjax.local_response_norm(x, **settings), jax.Array)
    assert_type(lrnjax.local_response_norm_pool(x, **conventions.caffe(5, axis=-1)), jax.Array)
    assert_type(lrnjax.nnx.LocalResponseNorm(**settings)(x), jax.Array)
    assert_type(lrnjax.linen.LocalResponseNormPool(relu=True, **settings)(x), jax.Array)

    settings["bias"]  # type: ignore[typeddict-item]
    conventions.tensorflow(size=5)  # type: ignore[call-arg]
    lrnjax.l2_normalize(x, **settings)  # type: ignore[call-overload]
    lrnjax.nnx.LocalResponseNormPool(**conventions.bigdl_within_channel(axis=(1, 2)))  # type: ignore[arg-type]


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = lrnjax.linen
        assert_type(layers.LocalResponseNorm(3, learnable=("alpha", "k"), name="n")(x), jax.Array)
        assert_type(layers.LocalResponseNorm(return_scale=True)(x), Pair)
        assert_type(layers.L2Normalize(return_norm=True, use_scale=True)(x), Pair)
        assert_type(layers.DivisiveNorm([1.0, 2.0], learnable="weights")(x), jax.Array)
        assert_type(layers.GlobalResponseNorm()(x, mask=x > 0), jax.Array)
        assert_type(layers.GeneralizedDivisiveNorm(inverse=True)(x), jax.Array)
        assert_type(layers.GeneralizedDivisiveNorm(alpha=1, kernel_size=(3, 3))(x), jax.Array)
        assert_type(layers.L2Normalize(use_scale=True, feature_axis=())(x), jax.Array)
        assert_type(layers.LocalResponseNormPool(learnable=("alpha", "k"))(x), jax.Array)

        layers.LocalResponseNorn()  # type: ignore[attr-defined]
        layers.LocalResponseNorm(3, bias=1.0)  # type: ignore[call-arg]
        layers.LocalResponseNorm(learnable=("size",))  # type: ignore[arg-type]
        layers.DivisiveNorm()  # type: ignore[call-arg]
        layers.L2Normalize(scale_init=20.0)  # type: ignore[arg-type]
        return layers.L2Normalize()(x)


class InNnx(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, flag: bool) -> None:
        self.lrn = lrnjax.nnx.LocalResponseNorm(learnable="alpha", rngs=rngs)
        self.pool = lrnjax.nnx.LocalResponseNormPool(use_bias=True, num_features=8)
        self.l2: lrnjax.nnx.L2Normalize = lrnjax.nnx.L2Normalize(8, use_scale=True)
        self.either = lrnjax.nnx.L2Normalize(return_norm=flag)
        self.grn = lrnjax.nnx.GlobalResponseNorm(8, gamma_init=nnx.initializers.normal(), rngs=rngs)
        self.gdn = lrnjax.nnx.GeneralizedDivisiveNorm(8, inverse=True)

        lrnjax.nnx.GlobalResponseNorm()  # type: ignore[call-arg]
        lrnjax.nnx.LocalResponseNorm(reduction="avg")  # type: ignore[arg-type]
        lrnjax.nnx.LocalResponseNorm(log_alpha=0.0)  # type: ignore[call-arg]

    def __call__(self, x: jax.Array) -> jax.Array:
        for variable in (self.lrn.log_alpha, self.pool.bias, self.l2.scale):
            assert_type(variable, nnx.Param[jax.Array])
        assert_type(self.grn.gamma, nnx.Param[jax.Array])
        assert_type(self.gdn.constants()["beta"], jax.Array)
        assert_type(self.either(x), jax.Array | Pair)

        _ = self.lrn.log_weights  # type: ignore[attr-defined]
        self.grn(x, x > 0)  # type: ignore[call-arg]
        return self.gdn(self.grn(self.l2(self.pool(self.lrn(x)))))
