"""Trains train.py's net with each batch split among devices, and optionally among processes.

python examples/train_sharded.py
python examples/train_sharded.py --mesh automatic
python examples/train_sharded.py --method pmap
python examples/train_sharded.py --processes 2 --process-id 1 &
python examples/train_sharded.py --processes 2 --process-id 0

It uses the accelerators that JAX finds, or else --host-devices CPU devices. The batch size must
divide among the devices.
"""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

import jax
import model
import numpy as np
import training
from data import Dataset, Split
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from options import at_least

# `jax.make_mesh` makes an explicit mesh by default, and `jax.sharding.Mesh` an automatic one.
AXIS_TYPES = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}


def own_share(array: np.ndarray) -> np.ndarray:
    """Every process draws the same batch, and keeps its own part."""
    return np.split(array, jax.process_count())[jax.process_index()]


def fit_with_jit(args: argparse.Namespace, dataset: Dataset, state: TrainState) -> None:
    # Each device has whole images, so lrnjax's CPU kernels run on each shard under either mesh.
    axis_type = AXIS_TYPES[args.mesh or "explicit"]
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), axis_types=(axis_type,))
    split = NamedSharding(mesh, PartitionSpec("batch"))
    replicated = NamedSharding(mesh, PartitionSpec())
    place = jax.make_array_from_process_local_data
    train_step = jax.jit(model.train_step)

    def step(state: TrainState, batch: Split) -> tuple[TrainState, jax.Array]:
        batch = jax.tree.map(lambda array: place(split, own_share(array)), batch)
        with jax.set_mesh(mesh):
            return train_step(state, batch)

    state = jax.tree.map(lambda array: place(replicated, np.asarray(array)), state)
    training.fit(args, dataset, state, step, local=jax.device_get, sharding=split)


def fit_with_pmap(args: argparse.Namespace, dataset: Dataset, state: TrainState) -> None:
    devices = jax.local_device_count()
    train_step = jax.pmap(functools.partial(model.train_step, axis_name="batch"), "batch")

    def step(state: TrainState, batch: Split) -> tuple[TrainState, jax.Array]:
        batch = jax.tree.map(lambda array: np.stack(np.split(own_share(array), devices)), batch)
        return train_step(state, batch)

    def first_copy(tree: Any) -> Any:
        return jax.tree.map(lambda array: np.asarray(array)[0], tree)

    state = jax.tree.map(lambda array: np.stack([array] * devices), state)
    training.fit(args, dataset, state, step, local=first_copy)


METHODS = {"jit": fit_with_jit, "pmap": fit_with_pmap}


def parse_arguments() -> argparse.Namespace:
    parser = training.make_parser(__doc__, "train_sharded")
    add, count = parser.add_argument, at_least(1)
    add("--method", choices=METHODS, default="jit", help="default: %(default)s")
    add("--mesh", choices=AXIS_TYPES, help="the kind of mesh for --method jit; default: explicit")
    add("--host-devices", type=count, default=2, help="CPU devices in each process; default: 2")
    add("--processes", type=count, default=1, help="how many you start on this machine")
    add("--process-id", type=at_least(0), default=0, help="process 0 reports")
    add("--port", type=count, default=12355, help="on 127.0.0.1; default: %(default)s")
    args = parser.parse_args()
    if args.mesh and args.method != "jit":
        parser.error(f"--mesh needs --method jit, got --method {args.method}")
    if args.process_id >= args.processes:
        parser.error(f"--process-id must be less than {args.processes}, got {args.process_id}")
    if args.port > 65535:
        parser.error(f"--port must be at most 65535, got {args.port}")
    return args


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_num_cpu_devices", args.host_devices)
    if args.processes > 1:
        address = f"127.0.0.1:{args.port}"
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,  # the default is every interface
        )

    devices = jax.device_count()
    if args.batch_size % devices:
        sys.exit(f"error: --batch-size {args.batch_size} does not divide among {devices} devices")
    dataset, state = training.prepare(args)
    if args.process_id == 0:
        print(
            f"Devices: {devices} ({jax.default_backend()}), processes: {args.processes}, "
            f"method: {args.method}, images per device: {args.batch_size // devices}"
        )
    METHODS[args.method](args, dataset, state)


if __name__ == "__main__":
    main()
