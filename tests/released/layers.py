"""The layers whose checkpoints are recorded, built as a program of that time built them.

Each function takes `lrnjax.linen` or `lrnjax.nnx`, and gives its layers by name.
"""

import numpy as np

import lrnjax

SHAPE = (2, 4, 5, 6)


def _features(api, count=SHAPE[-1]):
    return {"num_features": count} if api is lrnjax.nnx else {}


def format1(api):
    features = (SHAPE[-1],) if api is lrnjax.nnx else ()
    weights = api.gaussian_weights((3, 2), (1.0, 2.0)) * np.array([[1, 1], [1, 1], [0, 1]])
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


BY_FORMAT = {"format1": format1, "format2": format2}
