"""Compiles for a GPU that is not present, so that tests can read what the compilers made.

Needs `jax[cuda13]` and `nvidia-cuda-nvdisasm`:  JAX_PLATFORMS=cpu python -m pytest tests/h100
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import jax.experimental.mosaic.gpu  # it sets CUDA_ROOT, which must outlast `mock.patch.dict`
import numpy as np
from jax.experimental import topologies
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.h100 import dumps

MAJOR_CAPABILITY = {"H100": 9, "B200": 10, "GeForce RTX 5090": 12}
KERNEL_NUMBERS = itertools.count()


@dataclasses.dataclass
class CompiledProgram:
    hlo: str
    temporary_bytes: int
    kernels: list[dumps.CompiledKernel]

    @property
    def steps(self):
        """What it launches or moves: "fusion", "copy", "mosaic_gpu"..."""
        lines = self.hlo.partition("\nENTRY")[2].splitlines()[1:]
        found = (
            re.search('_target="(mosaic_gpu)', v) or re.search(r" ([a-z-]+)\(", v) for v in lines
        )
        free = ("parameter", "bitcast", "tuple", "get-tuple-element")
        return [match[1] for match in found if match and match[1] not in free]


@functools.cache
def absent_devices(gpu, count):
    """The H100's description serves for the others, with their name and compute capability."""
    config = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    if gpu != "H100":
        config = config.replace("H100 80GB HBM3", gpu)
        config = config.replace("major: 9", f"major: {MAJOR_CAPABILITY[gpu]}")
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


def compile_for(gpu, f, *args, devices=1):
    """With several `devices`, arguments are split along their first axis, over an explicit mesh.

    Mosaic GPU keeps the first architecture that it meets, so one process can serve only one `gpu`.
    """
    jax.clear_caches()  # a kernel that is not traced again would not be dumped again
    return compile_untraced(gpu, f, *args, devices=devices)


def compile_untraced(gpu, f, *args, devices=1):
    """`compile_for`, but quicker, where no `jit` inside `f` holds a kernel."""
    types = (jax.sharding.AxisType.Explicit if devices > 1 else jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.Mesh(np.array(absent_devices(gpu, devices)), ("device",), types)
    sharding = jax.NamedSharding(mesh, jax.P("device") if devices > 1 else jax.P())
    args = [jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for v in args]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
        _numbered_kernels() as traced,
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        lowered = jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",))
        compiled = lowered.compile({"xla_gpu_autotune_level": 0})
        kernels = [
            dumps.read(path, array_types)
            for name, array_types in traced.items()
            for path in pathlib.Path(folder).glob(f"{name}_*.ptx")
        ]
    return CompiledProgram(
        compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, kernels
    )


@contextlib.contextmanager
def _numbered_kernels():
    """Mosaic GPU compiles a kernel once per process, and dumps it only then, so rename each.

    Yields a dict, which gains each new name with the types of its operands and results.
    """
    make, traced = plgpu.kernel, {}

    def numbered(body, *, kernel_name, out_type, **options):
        name = f"{kernel_name}_{next(KERNEL_NUMBERS)}"

        def call(*operands):
            traced[name] = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in (*operands, *out_type)]
            return make(body, kernel_name=name, out_type=out_type, **options)(*operands)

        return call

    with mock.patch.object(plgpu, "kernel", numbered):
        yield traced
