"""Seeded random arrays."""

import numpy as np


def random(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def mixed_magnitudes(shape, dtype=np.float32, seed=0, decades=4):
    """Either sign, with each element's size drawn from 10**-decades to 10**decades."""
    rng = np.random.default_rng(seed)
    return (rng.choice([-1, 1], shape) * 10 ** rng.uniform(-decades, decades, shape)).astype(dtype)
