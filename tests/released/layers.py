"""The layers whose checkpoints are recorded, with the settings that each format added.

Each function takes `lrnjax.linen` or `lrnjax.nnx`, and gives its layers by name.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import lrnjax

SHAPE = (2, 4, 5, 6)


def _features(api, count=SHAPE[-1]):
    return {"num_features": count} if api is lrnjax.nnx else {}


def format1(api):
    features = (SHAPE[-1],) if api is lrnjax.nnx else ()
    weights = lrnjax.gaussian_weights((3, 2), (1.0, 2.0)) * np.array([[1, 1], [1, 1], [0, 1]])
    return {
        "lrn": api.LocalResponseNorm(3, alpha=2.0, k=1.5, learnable=("alpha", "beta", "k")),
        "lrn_fixed": api.LocalResponseNorm(**lrnjax.conventions.torch(4, 3.0, axis=-1)),
        "lrn_bfloat16": api.LocalResponseNorm(alpha=2.0, learnable="beta", param_dtype="bfloat16"),
        "l2": api.L2Normalize(axis=(1, 2), epsilon=1e-3),
        "divisive": api.DivisiveNorm(weights, axis=(1, 2), learnable=("weights", "beta", "k")),
        "grn": api.GlobalResponseNorm(*features),
    }


def format2(api):
    features = _features(api)
    return format1(api) | {
        "pool": api.LocalResponseNormPool(3, alpha=2.0, relu=True, use_bias=True, **features),
        "pool_fixed": api.LocalResponseNormPool(alpha=2.0, pool_first=True, ceil_mode=True),
        "l2_scaled": api.L2Normalize(use_scale=True, **features),
        "l2_feature_axis": api.L2Normalize(
            axis=(2, 3), use_scale=True, feature_axis=1, **_features(api, SHAPE[1])
        ),
        "divisive_wrapped": api.DivisiveNorm([1, 0, 2], padding="wrap", learnable="weights"),
        "gdn": api.GeneralizedDivisiveNorm(**features),
        "gdn_inverse": api.GeneralizedDivisiveNorm(
            inverse=True, axis=1, beta_min=0.9, gamma_init=0.3, **_features(api, SHAPE[1])
        ),
    }


def format3(api):
    features, first = _features(api), _features(api, SHAPE[1])
    return {
        # NNX keeps a setting in its state if it is a JAX scalar or a variable.
        "lrn_jax_scalars": api.LocalResponseNorm(
            3, alpha=jnp.float32(2), k=jnp.float32(1.5), learnable="alpha"
        ),
        "lrn_param": api.LocalResponseNorm(3, alpha=nnx.Param(jnp.float32(2)), learnable="k"),
        "pool_learned": api.LocalResponseNormPool(
            3, alpha=2.0, k=1.5, learnable=("alpha", "beta", "k"), use_bias=True, **features
        ),
        "l2_one_scale": api.L2Normalize(axis=(1, 3), use_scale=True, feature_axis=()),
        "divisive_edge": api.DivisiveNorm([1, 0, 2], padding="edge", learnable=("weights", "k")),
        "grn_channels_first": api.GlobalResponseNorm(axis=1, spatial_axes=3, **first),
        "gdn_exponents": api.GeneralizedDivisiveNorm(alpha=1, epsilon=1, **features),
        "gdn_window": api.GeneralizedDivisiveNorm(
            kernel_size=(3, 2), padding="symmetric", **features
        ),
        "gdn_depthwise": api.GeneralizedDivisiveNorm(
            axis=1, kernel_size=(2, 3), depthwise=True, **first
        ),
    }


BY_FORMAT = {"format1": format1, "format2": format2, "format3": format3}
