"""Each operator in float64 NumPy: `(x, g, *parameters) -> y, dx, *parameter gradients`."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.baselines import Axis, along, pool_padding
from tests import oracle

Array = np.ndarray
Results = tuple[Array, ...]


def _per_channel(v: Array, axis: int) -> Array:
    return v.sum(tuple(i for i in range(4) if i != axis))


def lrn(x: Array, g: Array, **kwargs: Any) -> Results:
    return oracle.lrn_all(x, g, **kwargs)[::2]


def l2(x: Array, g: Array, *, axis: int) -> Results:
    return oracle.l2_all(x, g, axis=axis)[::2]


def learned_constants(x: Array, g: Array, constants: Array, **kwargs: Any) -> Results:
    alpha, beta, k = constants
    y, scale, dx = oracle.lrn_all(x, g, **kwargs | {"alpha": alpha, "beta": beta, "k": k})
    dscale = -beta * g * y / scale
    sums = [dscale * (scale - k) / alpha, -g * y * np.log(scale), dscale]
    return y, dx, np.array([v.sum() for v in sums])


def divisive(x: Array, g: Array, weights: Array, *, beta: float, axis: Axis) -> Results:
    y, scale, dx = oracle.divisive_all(x, g, weights, beta=beta, axis=axis)
    reach = dict(zip(np.atleast_1d(axis).tolist(), weights.shape, strict=True))
    squares = np.pad(x * x, [(reach.get(i, 1) // 2,) * 2 for i in range(4)])
    windows = np.lib.stride_tricks.sliding_window_view(squares, weights.shape, tuple(reach))
    return y, dx, np.einsum("abcd,abcd...->...", -beta * g * y / scale, windows)


def grn(x: Array, g: Array, gamma: Array, beta: Array, *, axis: int) -> Results:
    space, gain = (1, 2) if axis == 3 else (2, 3), along(gamma, axis)
    response = np.sqrt((x * x).sum(space, keepdims=True))
    mean = response.mean(axis, keepdims=True) + 1e-6
    relative, product = response / mean, (g * x).sum(space, keepdims=True)
    dresponse = (gain * product - (gain * product * relative).mean(axis, keepdims=True)) / mean
    y = x * (gain * relative + 1) + along(beta, axis)
    dx = g * (gain * relative + 1) + x * (dresponse / response)
    return y, dx, _per_channel(product * relative, axis), _per_channel(g, axis)


def gdn(x: Array, g: Array, gamma: Array, beta: Array, *, axis: int) -> Results:
    x, g = np.moveaxis(x, axis, 3), np.moveaxis(g, axis, 3)
    scale = (x * x) @ gamma + beta
    y = x / np.sqrt(scale)
    dscale = -0.5 * g * y / scale
    dx = g / np.sqrt(scale) + 2 * x * (dscale @ gamma.T)
    dgamma = np.tensordot(x * x, dscale, ((0, 1, 2), (0, 1, 2)))
    return np.moveaxis(y, 3, axis), np.moveaxis(dx, 3, axis), dgamma, _per_channel(dscale, 3)


class Block:
    """The block's forward pass, and then its backward pass for a cotangent."""

    def __init__(
        self,
        x: Array,
        bias: Array,
        *,
        relu: bool,
        window_shape: tuple[int, int],
        strides: tuple[int, int],
        ceil_mode: bool,
        pool_first: bool,
        axis: int,
        **constants: Any,
    ) -> None:
        self.axis, self.pool_first, self.constants = axis, pool_first, constants
        u = np.moveaxis(x, axis, 3) + bias
        self.active = u > 0 if relu else np.True_
        self.u = u * self.active
        pairs = list(zip(u.shape[1:3], window_shape, strides, strict=True))
        ends = [(0, pool_padding(*pair, ceil_mode)) for pair in pairs]
        before_pool = self.u if pool_first else oracle.lrn(self.u, **constants)
        self.padded = np.pad(before_pool, [(0, 0), *ends, (0, 0)], constant_values=-np.inf)
        (rows, columns), (down, across) = np.subtract(self.padded.shape[1:3], window_shape), strides
        self.taps = [
            np.s_[:, i : i + rows + 1 : down, j : j + columns + 1 : across]
            for i, j in np.ndindex(*window_shape)
        ]
        self.pooled = np.max([self.padded[tap] for tap in self.taps], axis=0)

    def has_clear_winner(self, margin: float) -> Array:
        """False at each result whose gradient could take another path after rounding."""
        least = self.pooled - margin * np.abs(self.pooled)
        close = sum(self.padded[tap] >= least for tap in self.taps) > 1
        if self.pool_first:  # LRN spreads a cotangent over its window
            close = oracle.lrn_scale(close, **self.constants | {"k": 0}) > 0
        return np.moveaxis(~close, 3, self.axis)

    def results(self, g: Array) -> Results:
        """For a cotangent that is 0 wherever there is no clear winner."""
        y, g = self.pooled, np.moveaxis(g, self.axis, 3)
        if self.pool_first:
            y, g = lrn(y, g, **self.constants)
        du = np.zeros_like(self.padded)
        for tap in self.taps:
            du[tap] += g * (self.padded[tap] == self.pooled)
        du = du[:, : self.u.shape[1], : self.u.shape[2]]
        if not self.pool_first:
            du = oracle.lrn_grad(self.u, du, **self.constants)
        dx = du * self.active
        return np.moveaxis(y, 3, self.axis), np.moveaxis(dx, 3, self.axis), _per_channel(dx, 3)
