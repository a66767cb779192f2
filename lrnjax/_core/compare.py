"""Comparing both passes of a kernel with `xla`'s, on one device."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core import jax_compat
from lrnjax._core.op import Backend, Op, Target

_TOLERANCE = 2e-5  # relative to the largest value; one rounding in the result's dtype is added
_PERTURBATION = 1e-3  # relative to x: far more than a rounding error, yet it moves few maxima
_LONGEST_ERROR = 500  # characters


class Example(NamedTuple):
    """A call, a cotangent of its `y`, and `xla`'s results for them in float32."""

    op: Op
    x: np.ndarray
    g: np.ndarray
    expected: dict[str, np.ndarray]
    device: Any


class _Results(NamedTuple):
    by_name: dict[str, Any]
    choices: list[Any]  # the integer residuals, which have the shape of y


def random_input(shape: tuple[int, ...]) -> np.ndarray:
    """From -2 to 4, in steps that every dtype holds exactly."""
    return np.random.default_rng(0).integers(-127, 256, shape, np.int16).astype(np.float32) / 64


def make_example(xla: Backend, op: Op, shape: tuple[int, ...], device: Any) -> Example:
    """Only the types of the parameters of `op` count: they get values from 0.5 to 1.5."""
    rng, x = np.random.default_rng(1), random_input(shape)
    op = jax.tree.map(lambda v: rng.uniform(0.5, 1.5, v.shape).astype(v.dtype), op)
    # A positive cotangent keeps the parameters' gradients from being sums that cancel.
    g = rng.integers(1, 256, op.result_types(x)[0].shape).astype(np.float32) / 64
    run = _runner(xla, device, cache=True)

    # A correct kernel may break a near tie for a pool's maximum either way. So the cotangent is 0
    # wherever a small change of x moves the maximum.
    choices = run(op, x, g).choices
    for perturbed in _perturbed(x, rng) if choices else ():
        for choice, other in zip(choices, run(op, perturbed, g).choices, strict=True):
            g = g * (choice == other)
    return Example(op, x, g, run(op, x, g).by_name, device)


def fault(kernel: Backend, example: Example, dtype: Any, *, cache: bool = True) -> str | None:
    """Why `kernel` does not compile or run in `dtype`, or which of its results is wrong.

    It is compiled anew each time. Without `cache`, the backward pass gets no residuals.
    """
    op, x, g, expected, device = example
    try:
        results = _runner(kernel, device, cache)(op, x.astype(dtype), g.astype(dtype)).by_name
    except Exception as error:  # Pallas, ptxas and the driver raise all kinds
        return f"{type(error).__name__}: {textwrap.shorten(str(error), _LONGEST_ERROR)}"
    for name in sorted(results, key=lambda name: name != "y"):  # a wrong y spoils the rest
        actual, wanted = results[name].astype(np.float32), expected[name]
        rounding = float(jnp.finfo(results[name].dtype).eps)
        if not np.isfinite(actual).all():
            return f"{name} is not finite"
        if not np.allclose(actual, wanted, rounding, _TOLERANCE * abs(wanted).max()):
            return f"{name} differs from xla's by up to {abs(actual - wanted).max():.2g}"
    return None


def _perturbed(x: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """`x` moved both ways in two random directions. Equal values stay equal, to test exact ties."""
    values, index = np.unique(x, return_inverse=True)
    for change in rng.uniform(-_PERTURBATION, _PERTURBATION, (2, values.size)):
        for factor in (1 + change, 1 - change):
            yield (values * factor).astype(np.float32)[index].reshape(x.shape)


def _runner(backend: Backend, device: Any, cache: bool) -> Callable[..., _Results]:
    """`_both_passes`, from arrays on the host to arrays on the host."""
    target = jax_compat.device_target(device)
    compiled = jax.jit(functools.partial(_both_passes, backend, target, cache))

    def run(*arguments: Any) -> _Results:
        with jax.default_device(device), jax.disable_jit(False), jax.transfer_guard("allow"):
            return jax.device_get(compiled(*arguments))

    return run


def _both_passes(
    backend: Backend, target: Target, cache: bool, op: Op, x: jax.Array, g: jax.Array
) -> _Results:
    y, residuals = backend.forward(op, x, save=cache, target=target)
    saved = residuals if cache else ()
    dop, dx = backend.backward(op, x, saved, g, wrt=frozenset(op.parameters), target=target)
    results = {"y": y, "dx": dx} | {f"the gradient of {name}": dop[name] for name in op.parameters}
    choices = []
    for i, residual in enumerate(saved):
        if jnp.issubdtype(residual.dtype, jnp.integer):
            choices.append(residual)
        else:
            results[f"residual {i}"] = residual
    return _Results(results, choices)
