"""Gives a function of a window its own backward pass, and keeps forward mode."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lrnjax._core.jax_compat import is_zero_tangent
from lrnjax._ops.lcn.window import Window

Arrays = list[jax.Array]
Forward = Callable[[Window, Arrays], Arrays]
Backward = Callable[[Window, Arrays, Arrays, Arrays], Arrays]  # (..., inputs, results, cotangents)


def with_rule(forward: Forward, backward: Backward, window: Window, inputs: Arrays) -> Arrays:
    """JAX's own gradient would store an array for each tap, and take several times as long."""
    return forward(window, inputs) if window.plain else _run(forward, backward, window, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(forward: Forward, backward: Backward, window: Window, inputs: Arrays) -> Arrays:
    return forward(window, inputs)


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _jvp(forward: Forward, backward: Backward, primals: Any, tangents: Any) -> tuple[Arrays, Any]:
    """The tangent is `backward` transposed, which `grad` transposes back."""
    (window, inputs), (dwindow, dinputs) = primals, tangents
    results = _run(forward, backward, window, inputs)
    terms = []
    if not all(map(is_zero_tangent, dinputs)):
        _, transposed = jax.vjp(functools.partial(backward, window, inputs, results), results)
        terms += transposed(_with_zeros(inputs, dinputs))
    if not all(map(is_zero_tangent, dwindow.weights)):
        dwindow = dataclasses.replace(window, weights=_with_zeros(window.weights, dwindow.weights))
        terms.append(jax.jvp(lambda window: forward(window, inputs), [window], [dwindow])[1])
    return results, [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _with_zeros(arrays: Arrays, tangents: list[Any]) -> Arrays:
    pairs = zip(arrays, tangents, strict=True)
    return [jnp.zeros_like(v) if is_zero_tangent(t) else t for v, t in pairs]
