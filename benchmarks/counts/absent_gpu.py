"""Compiles for a GPU that is not present, and keeps what the compilers made.

It needs `jax[cuda13]`, and `JAX_PLATFORMS=cpu`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils  # it sets CUDA_ROOT, which must outlast `patch.dict`
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks.counts import dumps, traffic
from benchmarks.counts.gpus import GPUS, target_config

_KERNEL_NUMBERS = itertools.count()


@dataclasses.dataclass
class CompiledProgram:
    hlo: str
    temporary_bytes: int
    kernels: list[dumps.CompiledKernel]  # Pallas's
    fusions: list[dumps.Fusion]  # XLA's own kernels, if they were asked for

    @property
    def steps(self) -> list[str]:
        """What it launches or moves: "fusion", "copy", "mosaic_gpu"..."""
        return [step.kind for step in traffic.steps(self.hlo)]


@functools.cache
def absent_devices(gpu: str, count: int) -> list[Any]:
    config, shape = target_config(GPUS[gpu]), f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


def compile_for(gpu: str, f: Callable[..., Any], *args: Any, **options: Any) -> CompiledProgram:
    """As on a real `gpu` whose kernels have passed their check.

    Mosaic GPU keeps the first architecture that it meets, so one process can serve only one.
    """
    jax.clear_caches()  # a kernel that is not traced again would not be dumped again
    return compile_untraced(gpu, f, *args, **options)


def compile_untraced(
    gpu: str, f: Callable[..., Any], *args: Any, devices: int = 1, with_fusions: bool = False
) -> CompiledProgram:
    """`compile_for`, but quicker, where no `jit` inside `f` holds a kernel.

    With several `devices`, arguments are split along their first axis, over an explicit mesh.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
        _numbered_kernels() as traced,
        as_if_present(gpu),
    ):
        options: dict[str, Any] = {"xla_gpu_autotune_level": 0}
        if with_fusions:
            options |= {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx|llvm"}
        compiled = lower_for(gpu, f, *args, devices=devices).compile(options)
        kernels = [
            dumps.read_kernel(path, kernel)
            for name, kernel in traced.items()
            for path in pathlib.Path(folder).glob(f"{name}_*.ptx")
        ]
        fusions = dumps.read_fusions(pathlib.Path(folder)) if with_fusions else []
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return CompiledProgram(compiled.as_text(), temporary_bytes, kernels, fusions)


@contextlib.contextmanager
def as_if_present(gpu: str) -> Iterator[None]:
    """Otherwise Mosaic GPU takes it for a Hopper, and `implementation=None` takes no kernel."""
    with (
        mock.patch.object(utils, "_infer_arch", return_value=GPUS[gpu].capability),
        mock.patch("lrnjax._gpu.devices.default_device", return_value=absent_devices(gpu, 1)[0]),
        mock.patch("lrnjax._core.first_use.failure", return_value=None),
    ):
        yield


def lower_for(gpu: str, f: Callable[..., Any], *args: Any, devices: int = 1) -> Any:
    """As a user would, ahead of time."""
    types = (jax.sharding.AxisType.Explicit if devices > 1 else jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.Mesh(np.array(absent_devices(gpu, devices)), ("device",), types)
    sharding = jax.NamedSharding(mesh, jax.P("device") if devices > 1 else jax.P())
    placed = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(f).trace(*placed).lower(lowering_platforms=("cuda",))


@contextlib.contextmanager
def _numbered_kernels() -> Iterator[dict[str, dumps.TracedKernel]]:
    """Mosaic GPU compiles a kernel once per process, and dumps it only then, so rename each."""
    make, traced = plgpu.kernel, {}

    def numbered(body: Any, *, kernel_name: str, out_type: Any, **options: Any) -> Any:
        name = f"{kernel_name}_{next(_KERNEL_NUMBERS)}"

        def call(*operands: Any) -> Any:
            with mock.patch.object(lax, "fori_loop", wraps=lax.fori_loop) as loop:
                results = make(body, kernel_name=name, out_type=out_type, **options)(*operands)
            types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in (*operands, *out_type)]
            trips = int(loop.call_args.args[1]) if loop.called else 1
            traced[name] = dumps.TracedKernel(types[: len(operands)], types[len(operands) :], trips)
            return results

        return call

    with mock.patch.object(plgpu, "kernel", numbered):
        yield traced
