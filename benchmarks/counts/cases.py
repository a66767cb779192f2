"""What is counted: the layers of AlexNet and GoogLeNet, at a batch of 128."""

from __future__ import annotations

from benchmarks import cases
from benchmarks.layers import GRN_LAYERS, LAYERS, POOL_LAYERS, Layer

BATCH = 128
_NETS = ("AlexNet", "GoogLeNet")
_LAYERS = [layer for layer in LAYERS if layer.net in _NETS]
_POOLS = [pool for pool in POOL_LAYERS if pool.layer.net in _NETS]

WITH_KERNELS = {
    "LRN": [cases.lrn(layer, BATCH, True) for layer in _LAYERS],
    "LRN, channels first": [cases.lrn(layer, BATCH, False) for layer in _LAYERS],
    "LRN-pool": [cases.lrn_pool(v, BATCH, True) for v in _POOLS if not v.pool_first],
    "Pooling first": [cases.lrn_pool(v, BATCH, True) for v in _POOLS if v.pool_first],
    "L2": [cases.over_channels("l2", layer, BATCH, True) for layer in _LAYERS],
    "L2, channels first": [cases.over_channels("l2", layer, BATCH, False) for layer in _LAYERS],
}
WITHOUT_KERNELS = {
    "LRN, learning its constants": cases.learned_constants(WITH_KERNELS["LRN"][0]),
    "LRN, 3×3 within each channel": cases.lrn(LAYERS[-2], BATCH, True),
    "`divisive_norm`, 5 weights": cases.learned_weights(LAYERS[0], BATCH, True, within=False),
    "GRN": cases.over_channels("grn", GRN_LAYERS[1], BATCH, True),
    "GDN": cases.over_channels("gdn", Layer("GDN", 192, 32, 32), BATCH, True),
}
