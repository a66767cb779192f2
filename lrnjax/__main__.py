"""`python -m lrnjax`: says what runs on this machine, checks every kernel, and times it.

It exits with 1 if a kernel disagrees with `implementation="plain"`.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import os
import platform
import sys
import timeit
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lrnjax import _cpu
from lrnjax._choice import FUNCTIONS, choose_implementation
from lrnjax._core.dispatch import Choice

_CHANNELS, _SIDE = 96, 27
_TOLERANCE = 2e-5  # of the largest value, for both float32 results; 16-bit types add one rounding
_NEAR_TIE = 1e-4  # a pooling window's two largest values are this close, relative to the largest
_POOL = {"window_shape": (3, 3), "strides": (2, 2)}
_DTYPES = ("float32", "bfloat16", "float16")
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}  # a check runs once, so compiling dominates


class _Case(NamedTuple):
    label: str
    function: str
    parameters: dict[str, Any]  # differentiated, as x is
    settings: dict[str, Any]

    def shape(self, batch: int) -> tuple[int, ...]:
        first = self.settings.get("axis") == 1
        return (batch, _CHANNELS, _SIDE, _SIDE) if first else (batch, _SIDE, _SIDE, _CHANNELS)

    def call(self, implementation: str | None, x: Any, parameters: dict[str, Any]) -> jax.Array:
        function = FUNCTIONS[self.function]
        return function(x, **parameters, **self.settings, implementation=implementation)

    def choice(self, x: Any, implementation: str | None = None) -> Choice:
        arguments = self.parameters | self.settings
        return choose_implementation(
            x, function=self.function, implementation=implementation, **arguments
        )

    def step(self, implementation: str, x: Any, parameters: dict[str, Any], g: Any) -> list[Any]:
        """Forward plus backward: `y` and every gradient."""
        y, pullback = jax.vjp(functools.partial(self.call, implementation), x, parameters)
        return jax.tree.leaves((y, pullback(g)))

    def arguments(self, batch: int) -> tuple[np.ndarray, dict[str, Any], np.ndarray]:
        """Values that every dtype holds exactly. A positive `g` keeps sums from cancelling."""
        rng = np.random.default_rng(0)
        x = rng.integers(-127, 256, self.shape(batch), np.int16).astype(np.float32) / 64
        y = jax.eval_shape(functools.partial(self.call, "plain"), x, self.parameters)
        return x, self.parameters, rng.integers(1, 256, y.shape, np.int16).astype(np.float32) / 64

    def clear_winners(self, x: np.ndarray) -> np.ndarray | bool:
        """False at each pooling window where rounding could pick another maximum.

        A right kernel may send the gradient to either one, so the check sends none there.
        """
        if self.function != "local_response_norm_pool" or self.settings.get("pool_first"):
            return True  # only LRN before the pool rounds differently from kernel to kernel
        no_pool = {"window_shape": (1, 1), "strides": (1, 1)}
        normalized = self._replace(settings=self.settings | no_pool)
        values = jax.jit(functools.partial(normalized.call, "plain"))(x, self.parameters)
        image_axes = (2, 3) if self.settings["axis"] == 1 else (1, 2)
        windows = sliding_window_view(np.asarray(values), _POOL["window_shape"], image_axes)
        for axis, stride in zip(image_axes, _POOL["strides"], strict=True):
            windows = windows.take(range(0, windows.shape[axis], stride), axis)
        largest = windows.max((-2, -1), keepdims=True)
        return (windows >= (1 - _NEAR_TIE) * largest).sum((-2, -1)) == 1


def _cases() -> Iterator[_Case]:
    """`alpha` is large, since at 1e-4 a wrong window would pass."""
    vector = np.linspace(-1, 1, _CHANNELS, dtype=np.float32)
    weights = np.linspace(0.1, 0.9, 9, dtype=np.float32)
    for layout, axis in [("last", -1), ("first", 1)]:
        lrn = {"axis": axis, "alpha": 2.0}
        pool = {**lrn, **_POOL, "relu": True}
        yield _Case(f"channels {layout}", "local_response_norm", {}, lrn)
        yield _Case(f"channels {layout}", "local_response_norm_pool", {"bias": vector}, pool)
        yield _Case(f"channels {layout}", "l2_normalize", {}, {"axis": axis})
        affine = {"gamma": vector, "beta": vector}
        yield _Case(f"channels {layout}", "global_response_norm", affine, {"axis": axis})
    constants = {"alpha": jnp.float32(2), "beta": jnp.float32(0.6), "k": jnp.float32(1.5)}
    yield _Case("learned constants", "local_response_norm", constants, {})
    yield _Case("recomputing", "local_response_norm", {}, {"alpha": 2.0, "cache_scale": False})
    yield _Case("3x3", "local_response_norm", {}, {"size": 3, "alpha": 2.0, "axis": (1, 2)})
    first = {"alpha": 2.0, "relu": True, "pool_first": True}
    yield _Case("pooling first", "local_response_norm_pool", {"bias": vector}, first)
    yield _Case("5 weights", "divisive_norm", {"weights": weights[:5]}, {})
    yield _Case("3x3", "divisive_norm", {"weights": weights.reshape(3, 3)}, {"axis": (1, 2)})


def _kernel_runs(case: _Case, x: np.ndarray, kernel: str) -> bool:
    try:
        case.choice(x, kernel)
    except ValueError:
        return False
    return True


def _mismatches(case: _Case, kernel: str) -> Iterator[str]:
    """The dtypes and instruction sets in which `kernel` disagrees with `plain`."""
    x, parameters, g = case.arguments(2)
    g *= case.clear_winners(x)

    def run(implementation: str, dtypes: Sequence[str]) -> list[Any]:
        """Compiles anew, since that is when `LRNJAX_ISA` is read."""
        steps = jax.jit(
            lambda calls: [case.step(implementation, *call) for call in calls],
            compiler_options=_UNOPTIMIZED if kernel == "native" else None,
        )
        return steps([(x.astype(dtype), parameters, g.astype(dtype)) for dtype in dtypes])

    (expected,) = run("plain", ["float32"])
    for isa in _cpu.instruction_sets() if kernel == "native" else [""]:
        with _instruction_set(isa):
            results = run(kernel, _DTYPES)
        for dtype, actual in zip(_DTYPES, results, strict=True):
            if not all(map(_agree, actual, expected)):
                yield f"{dtype} {isa}".strip()


@contextlib.contextmanager
def _instruction_set(name: str) -> Iterator[None]:
    before = os.environ.get("LRNJAX_ISA")
    os.environ["LRNJAX_ISA"] = name
    try:
        yield
    finally:
        if before is None:
            del os.environ["LRNJAX_ISA"]
        else:
            os.environ["LRNJAX_ISA"] = before


def _agree(actual: jax.Array, expected: jax.Array) -> bool:
    rounding, wanted = float(jnp.finfo(actual.dtype).eps), np.asarray(expected)
    return np.allclose(
        np.asarray(actual, np.float32), wanted, rounding, _TOLERANCE * abs(wanted).max()
    )


def _milliseconds(case: _Case, implementation: str, arguments: Any) -> float:
    step = jax.jit(functools.partial(case.step, implementation))
    times = timeit.repeat(lambda: jax.block_until_ready(step(*arguments)), number=1, repeat=6)
    return 1e3 * min(times[1:])  # the first call compiles


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[Any]:
    """The default device, and the CPU too unless `JAX_PLATFORMS` leaves it out."""
    devices = [jax.devices()[0]]
    with contextlib.suppress(RuntimeError):
        devices.append(jax.devices("cpu")[0])
    return list(dict.fromkeys(devices))


def main() -> int:
    argparse.ArgumentParser("python -m lrnjax", description=__doc__).parse_args()
    versions = (f"{name} {_version(name)}" for name in ("lrnjax", "jax", "jaxlib", "flax"))
    print(", ".join(versions))
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"instruction sets: {', '.join(_cpu.instruction_sets()) or 'none, as native is missing'}")
    print("generalized_divisive_norm is a matrix product, and has no kernel")

    mismatched = False
    for device in _devices():
        kernel, batch = ("native", 16) if device.platform == "cpu" else ("pallas", 256)
        print(f"\nOn {device.device_kind}: forward + backward, batch {batch}, float32, in ms")
        print(f"{'':44} {'runs on':8} {kernel:>8} {'xla':>8}  check")
        reasons: dict[str, None] = {}
        for case in _cases():
            x, _, _ = arguments = jax.device_put(case.arguments(batch), device)
            choice = case.choice(x)
            row = f"{f'{case.function}, {case.label}':44} {choice.name:8}"
            if choice.name != kernel:
                reasons[choice.reason] = None
            if not _kernel_runs(case, x, kernel):
                print(f"{row} {'':17}  no kernel", flush=True)
                continue
            with jax.default_device(device):
                wrong = list(_mismatches(case, kernel))
            mismatched |= bool(wrong)
            times = (f"{_milliseconds(case, name, arguments):8.2f}" for name in (kernel, "xla"))
            print(row, *times, f" MISMATCH in {', '.join(wrong)}" if wrong else " ok", flush=True)
        for reason in reasons:
            print(f"- {reason}")
    return int(mismatched)


if __name__ == "__main__":
    sys.exit(main())
