"""LRN's hard inputs, on the other operators that contain LRN, set up to compute just that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.ops.lrn.test_hard_inputs import FAULTS
from tests.support import skip_if_refused

# x, then size, before, alpha, beta and k for reduction="sum".
EXTREMES = {
    "the power overflows": (4e-9 * np.array([1, 0, -2, 3]), (5, 2, 2e-5, 2, 0)),
    "the power underflows": (3e6 * np.array([1, 0.5, -2, 3]), (5, 2, 0.2, 3, 1)),
    "a negative beta's power overflows": (1e-5 * np.array([1, 0, -2, 3]), (3, 1, 1e29, -2, 0)),
    "an all-zero window at k = 0": ([0, 0, 0, 0, 1, 2], (3, 1, 1, 0.75, 0)),
    "the same, with a general beta": ([0, 0, 0, 0, 1, 2], (3, 1, 1, 0.625, 0)),
    "the same, with beta 0": ([0, 0, 0, 0, 1, 2], (3, 1, 1, 0, 0)),
    "the squares overflow": ([1e30, 1, 0, 0, 2], (3, 1, 1, 0.75, 1)),
    "the same, with a whole beta": ([1e30, 1, 0, 0, 2], (3, 1, 1, 1, 1)),
}
DX_OUT_OF_RANGE = [
    "the power overflows",
    "the power underflows",
    "a negative beta's power overflows",
]
CASES = {name: case[:2] for name, case in FAULTS.items()} | EXTREMES


def as_lrn_pool(pool_first):
    def arguments(size, before, alpha):
        pooling = {"window_shape": (1, 1), "strides": 1, "pool_first": pool_first}
        window = {"size": size, "before": before, "alpha": alpha, "reduction": "sum"}
        return lrnjax.local_response_norm_pool, pooling | window

    return arguments


def as_divisive_norm(size, before, alpha):
    weights = jnp.full(size, alpha, jnp.float32)
    if before != (size - 1) // 2:  # its centre is fixed, so a weight of 0 moves the window
        weights = jnp.pad(weights, (0, 1))
    return lrnjax.divisive_norm, {"weights": weights}


OPERATORS = {
    "LRN, then pool": as_lrn_pool(pool_first=False),
    "pool, then LRN": as_lrn_pool(pool_first=True),
    "divisive_norm": as_divisive_norm,
}


def expected_step(x, g, size, **kwargs):
    """The oracle's y and dx, with the documented 0 where a window's squares overflow float32."""
    overflows = oracle.lrn_scale(x, size, **kwargs) > np.finfo(np.float32).max
    overflows &= np.isfinite(x).all()
    y, _, dx = oracle.lrn_all(x, np.where(overflows, 0, g), size, **kwargs)
    return np.where(overflows, 0, y), dx


@pytest.mark.parametrize("operator", OPERATORS)
def test_hard_inputs(implementation, operator):
    @functools.cache
    def stepper(size, before):
        def step(x, g, alpha, beta, k):
            function, kwargs = OPERATORS[operator](size, before, alpha)
            kwargs |= {"beta": beta, "k": k}
            with skip_if_refused(implementation, function, x, **kwargs):
                call = functools.partial(function, implementation=implementation, **kwargs)
                y, vjp = jax.vjp(call, x)
            return y, *vjp(g)

        # Traced constants let the cases share a program, but the GPU kernels need Python numbers.
        return jax.jit(step, static_argnums=(2, 3, 4) if implementation == "pallas" else ())

    for name, (values, (size, before, *constants)) in CASES.items():
        # Zeros at the end are as good as the padding, and give every case one shape.
        x = np.tile(np.pad(np.float32(values), (0, 8 - len(values))), (1, 2, 20, 1))
        g = oracle.random(x.shape)
        alpha, beta, k = np.float32(constants).tolist()
        y, dx = stepper(size, before)(x, g, alpha, beta, k)
        kwargs = {"before": before, "alpha": alpha, "beta": beta, "k": k, "reduction": "sum"}
        expected_y, expected_dx = expected_step(x, g, size, **kwargs)
        try:
            oracle.assert_each_close(y, expected_y)
            if name not in DX_OUT_OF_RANGE:
                oracle.assert_close(dx, expected_dx)
        except AssertionError as error:
            error.add_note(f"In the case: {name}")
            raise
