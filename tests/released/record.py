"""Writes one format's folder, from that format's release. Later code would pin nothing.

Run it from the project's root, in an environment with jax 0.10.2 but without lrnjax itself.
CHECKOUT has the release, with its C++ built and no `tests`:

    PYTHONPATH=CHECKOUT:. python -P -m tests.released.record format3 CHECKOUT

A new format first needs its functions in `layers.py` and `programs.py`.
"""

import pathlib
import sys

import jax
import numpy as np
from flax import nnx, serialization

import lrnjax
from tests.released import layers, programs

HERE = pathlib.Path(__file__).parent
ROOT = pathlib.Path(lrnjax.__file__).parents[1]
RNG = np.random.default_rng(0)


def random(*shape, dtype=np.float32):
    return RNG.normal(size=shape).astype(dtype)


def checkpoints(build):
    """Variables moved away from their start, as by training, and each layer's result with them."""
    x = random(*layers.SHAPE)
    record = {"x": x, "linen": {}, "nnx": {}}

    def trained(tree):
        tree = jax.tree.map(jax.numpy.asarray, tree)
        return jax.tree.map(lambda p: p + 0.3 * random(*p.shape).astype(p.dtype), tree)

    for name, layer in build(lrnjax.linen).items():
        start = layer.init(jax.random.key(0), x)
        variables = trained(start)
        y = layer.apply(variables, x)
        record["linen"][name] = {"start": start, "trained": variables, "y": y}
    for name, layer in build(lrnjax.nnx).items():
        start = nnx.to_pure_dict(nnx.state(layer))
        variables = trained(start)
        nnx.update(layer, variables)
        record["nnx"][name] = {"start": start, "trained": variables, "y": layer(x)}
    return record


def exported_programs(build):
    """Each program, exported, with its arguments and results."""
    allowed = [jax.export.DisabledSafetyCheck.custom_call("lrnjax_native")]
    record = {}
    for name, (f, *args) in build(random).items():
        with jax.enable_x64(name.endswith("float64")):
            exported = jax.export.export(jax.jit(f), disabled_checks=allowed)(*args)
            assert "lrnjax_native" in exported.mlir_module(), name
            results = [np.asarray(result) for result in exported.call(*args)]
        record[name] = {"program": bytes(exported.serialize()), "args": args, "results": results}
    return record


def main(name, checkout):
    if not ROOT.samefile(checkout):
        sys.exit(f"lrnjax must be imported from {checkout}, and came from {ROOT}")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps paths out of the programs
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    for file, record in [
        ("checkpoints.msgpack", checkpoints(layers.BY_FORMAT[name])),
        ("programs.msgpack", exported_programs(programs.BY_FORMAT[name])),
    ]:
        (folder / file).write_bytes(serialization.msgpack_serialize(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
