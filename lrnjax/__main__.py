"""`python -m lrnjax`: says what runs on this machine, checks every kernel, and times it.

It exits with 1 if a kernel fails to run, or disagrees with `implementation="xla"`.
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
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax import _cpu
from lrnjax._core import autodiff, compare, jax_compat
from lrnjax._core.dispatch import Choice
from lrnjax._ops.choice import FUNCTIONS, choose_implementation

_CHANNELS, _SIDE = 96, 27
_DTYPES = ("float32", "bfloat16", "float16")


class _Case(NamedTuple):
    label: str
    function: str
    parameters: dict[str, Any]  # differentiated, as x is
    settings: dict[str, Any]

    def shape(self, batch: int) -> tuple[int, ...]:
        first = self.settings.get("axis") == 1
        return (batch, _CHANNELS, _SIDE, _SIDE) if first else (batch, _SIDE, _SIDE, _CHANNELS)

    def call(self, implementation: str, x: Any, parameters: dict[str, Any]) -> jax.Array:
        function = FUNCTIONS[self.function]
        return function(x, **parameters, **self.settings, implementation=implementation)

    def choice(self, x: Any, implementation: str | None = None) -> Choice:
        arguments = self.parameters | self.settings
        return choose_implementation(
            x, function=self.function, implementation=implementation, **arguments
        )


def _cases() -> Iterator[_Case]:
    """`alpha` is large, since at 1e-4 a wrong window would pass."""
    vector = np.linspace(-1, 1, _CHANNELS, dtype=np.float32)
    weights = np.linspace(0.1, 0.9, 9, dtype=np.float32)
    for layout, axis in [("last", -1), ("first", 1)]:
        lrn = {"axis": axis, "alpha": 2.0}
        pool = {**lrn, "relu": True}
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


def _kernel_runs(case: _Case, x: jax.Array, kernel: str) -> bool:
    try:
        case.choice(x, kernel)
    except ValueError:
        return False
    return True


def _faults(case: _Case, kernel: str, device: Any) -> Iterator[str]:
    """What goes wrong in `kernel`, for each dtype and instruction set."""
    x = jax.ShapeDtypeStruct(case.shape(2), "float32")
    backends, op = autodiff.describe(FUNCTIONS[case.function], x, case.parameters | case.settings)
    example = compare.make_example(backends["xla"], op, x.shape, device)
    cache = case.settings.get("cache_scale", True)
    for isa in _cpu.instruction_sets() if kernel == "native" else [""]:
        for dtype in _DTYPES:
            with _instruction_set(isa):
                fault = compare.fault(backends[kernel], example, dtype, cache=cache)
            if fault:
                yield f"{f'{dtype} {isa}'.strip()}: {fault}"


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


def _milliseconds(case: _Case, implementation: str, x: jax.Array) -> float:
    call = functools.partial(case.call, implementation)

    @jax.jit
    def step(x: jax.Array, parameters: dict[str, Any], g: jax.Array) -> Any:
        y, pullback = jax.vjp(call, x, parameters)
        return y, pullback(g)

    g = compare.random_input(jax.eval_shape(call, x, case.parameters).shape)
    arguments = jax.device_put((x, case.parameters, g), x.sharding)
    times = timeit.repeat(lambda: jax.block_until_ready(step(*arguments)), number=1, repeat=6)
    return 1e3 * min(times[1:])  # the first call compiles


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[Any]:
    """The default device, and the CPU too unless `JAX_PLATFORMS` leaves it out."""
    return list(dict.fromkeys([jax.devices()[0], *jax_compat.devices_of("cpu")[:1]]))


def main() -> int:
    argparse.ArgumentParser("python -m lrnjax", description=__doc__).parse_args()
    versions = (f"{name} {_version(name)}" for name in ("lrnjax", "jax", "jaxlib", "flax"))
    print(", ".join(versions))
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"instruction sets: {', '.join(_cpu.instruction_sets()) or 'none, as native is missing'}")
    print("generalized_divisive_norm and local_contrast_norm have no kernel")

    failed = False
    for device in _devices():
        kernel, batch = ("native", 16) if device.platform == "cpu" else ("pallas", 256)
        print(f"\nOn {device.device_kind}: forward + backward, batch {batch}, float32, in ms")
        print(f"{'':44} {'runs on':8} {kernel:>8} {'xla':>8}  check")
        reasons: dict[str, None] = {}
        for case in _cases():
            x = jax.device_put(compare.random_input(case.shape(batch)), device)
            choice = case.choice(x)
            row = f"{f'{case.function}, {case.label}':44} {choice.name:8}"
            if choice.name != kernel:
                reasons[choice.reason] = None
            if not _kernel_runs(case, x, kernel):
                print(f"{row} {'':17}  no kernel", flush=True)
            elif faults := list(_faults(case, kernel, device)):
                print(f"{row} {'':17}  FAILED", *faults, sep="\n    ", flush=True)
                failed = True
            else:
                times = (f"{_milliseconds(case, name, x):8.2f}" for name in (kernel, "xla"))
                print(row, *times, " ok", flush=True)
        for reason in reasons:
            print(f"- {reason}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
