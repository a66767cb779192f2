"""Writes one format's folder, from that format's release. Later code would pin nothing.

Run it from the project's root, in an environment with jax 0.10.2 and the examples' and ONNX's
packages, but without lrnjax itself. CHECKOUT has the release, with its C++ built and no `tests`:

    PYTHONPATH=CHECKOUT:. python -P -m tests.released.record format2 CHECKOUT

A new format first needs its functions in `layers.py` and `programs.py`.
"""

import json
import pathlib
import sys

import jax
import numpy as np
from flax import nnx, serialization

import lrnjax
from tests.released import layers, programs, surface

HERE = pathlib.Path(__file__).parent
ROOT = pathlib.Path(lrnjax.__file__).parents[1]
EXAMPLES = [f"examples/{name}.py" for name in ("train", "train_sharded", "visualize", "port_onnx")]
RNG = np.random.default_rng(0)


def random(*shape, dtype=np.float32):
    return RNG.normal(size=shape).astype(dtype)


def signatures():
    modules = (lrnjax, lrnjax.conventions, lrnjax.linen, lrnjax.nnx)
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    names += [f"{name}.__call__" for name in names if name.endswith(("Norm", "Normalize", "Pool"))]
    names += [f"{name}.constants" for name in names if hasattr(surface.resolve(name), "constants")]
    return {name: surface.signature(name) for name in names if callable(surface.resolve(name))}


def command_lines(command):
    """Every flag with every choice, or else with a value like its default."""
    lines = [[]]
    for action in surface.parser(command, ROOT)._actions[1:]:
        if action.nargs == 0:
            lines.append(action.option_strings)
            continue
        default = action.default[0] if isinstance(action.default, list) else action.default
        made_up = 1 if action.type in (int, float) else "a_value"
        value = default if isinstance(default, int | float | str) else made_up
        for choice in action.choices or [value]:
            lines.append([*action.option_strings, str(choice)])
        if action.nargs in ("+", "*"):
            lines.append([*action.option_strings, *map(str, (action.default or [value] * 2)[:2])])
        if action.nargs == "*":
            lines.append(action.option_strings)
    return lines


def checkpoints(build):
    """Variables moved away from their start, as by training, and each layer's result with them."""
    x = random(*layers.SHAPE)
    record = {"x": x, "linen": {}, "nnx": {}}

    def trained(tree):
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


def write_json(path, record):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(name, checkout):
    if not ROOT.samefile(checkout):
        sys.exit(f"lrnjax must be imported from {checkout}, and came from {ROOT}")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps paths out of the programs
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    write_json(folder / "signatures.json", signatures())
    commands = [*EXAMPLES, "benchmarks", "benchmarks.gpu"]
    write_json(folder / "command_lines.json", {c: command_lines(c) for c in commands})
    for file, record in [
        ("checkpoints.msgpack", checkpoints(layers.BY_FORMAT[name])),
        ("programs.msgpack", exported_programs(programs.BY_FORMAT[name])),
    ]:
        (folder / file).write_bytes(serialization.msgpack_serialize(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
