"""Writes this folder's data. It is never run again on later code: that would pin nothing.

With jax 0.10.2, and a checkout of e71145c whose C++ is built:

    cd tests && PYTHONPATH=CHECKOUT python -m released.record
"""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

import lrnjax
from tests.released import layers, surface

HERE = pathlib.Path(__file__).parent
ROOT = pathlib.Path(lrnjax.__file__).parents[1]
EXAMPLES = [f"examples/{name}.py" for name in ("train", "train_sharded", "visualize", "port_onnx")]
RNG = np.random.default_rng(0)


def random(*shape, dtype=np.float32):
    return RNG.normal(size=shape).astype(dtype)


def signatures():
    modules = (lrnjax, lrnjax.conventions, lrnjax.linen, lrnjax.nnx)
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    names += [f"{name}.__call__" for name in names if name.endswith(("Norm", "Normalize"))]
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
        value = default if isinstance(default, int | float | str) else "a_value"
        for choice in action.choices or [value]:
            lines.append([*action.option_strings, str(choice)])
        if action.nargs in ("+", "*"):
            lines.append([*action.option_strings, *map(str, action.default[:2])])
        if action.nargs == "*":
            lines.append(action.option_strings)
    return lines


def checkpoints():
    """Variables moved away from their start, as by training, and each layer's result with them."""
    x = random(*layers.SHAPE)
    record = {"x": x, "linen": {}, "nnx": {}}

    def trained(tree):
        return jax.tree.map(lambda p: p + 0.3 * random(*p.shape).astype(p.dtype), tree)

    for name, layer in layers.build(lrnjax.linen).items():
        start = layer.init(jax.random.key(0), x)
        variables = trained(start)
        y = layer.apply(variables, x)
        record["linen"][name] = {"start": start, "trained": variables, "y": y}
    for name, layer in layers.build(lrnjax.nnx).items():
        start = nnx.to_pure_dict(nnx.state(layer))
        variables = trained(start)
        nnx.update(layer, variables)
        record["nnx"][name] = {"start": start, "trained": variables, "y": layer(x)}
    return record


def programs():
    """Each mode of the `lrnjax_native` call, exported, with arguments and results."""
    lrn = functools.partial(lrnjax.local_response_norm, alpha=2.0, implementation="native")
    l2 = functools.partial(lrnjax.l2_normalize, implementation="native")
    x, alphas = random(2, 3, 4, 19), np.float32([0.5, 3.0])

    def step(f, **settings):
        def run(x):
            y, pullback = jax.vjp(functools.partial(f, **settings), x)
            return y, *pullback(jnp.flip(x))

        return run

    cases = {
        "lrn_forward": (lambda x: [lrn(x)], x),
        "lrn_saving": (lambda x: lrn(x, 4, beta=0.6, return_scale=True), x),
        "lrn_cached": (step(lrn), x),
        "lrn_recomputing": (step(lrn, cache_scale=False, size=4, before=2, beta=0.6), x),
        "lrn_channels_first": (step(lrn, size=3, axis=1), x),
        "lrn_two_axes": (step(lrn, size=(3, 2), axis=(1, 2)), x),
        "lrn_traced_constants": (lambda x, a: step(lrn, alpha=a[1], k=a[0])(x), x, alphas),
        "lrn_mapped_constants": (jax.vmap(lambda x, a: step(lrn, alpha=a)(x)), x, alphas),
        "lrn_bfloat16": (step(lrn), x.astype(jnp.bfloat16)),
        "lrn_float16": (step(lrn), x.astype(np.float16)),
        "lrn_float64": (step(lrn), x.astype(np.float64)),
        "l2_forward": (lambda x: [l2(x)], x),
        "l2_saving": (lambda x: l2(x, return_norm=True), x),
        "l2_backward": (step(l2), x),
        "l2_two_axes": (step(l2, axis=(1, 2), epsilon=3.0), x),
    }
    allowed = [jax.export.DisabledSafetyCheck.custom_call("lrnjax_native")]
    record = {}
    for name, (f, *args) in cases.items():
        with jax.enable_x64(name.endswith("float64")):
            exported = jax.export.export(jax.jit(f), disabled_checks=allowed)(*args)
            assert "lrnjax_native" in exported.mlir_module()
            results = [np.asarray(result) for result in exported.call(*args)]
        record[name] = {"program": bytes(exported.serialize()), "args": args, "results": results}
    return record


def write_json(name, record):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps paths out of the programs
    write_json("signatures.json", signatures())
    commands = [*EXAMPLES, "benchmarks", "benchmarks.gpu"]
    write_json("command_lines.json", {command: command_lines(command) for command in commands})
    for record in (checkpoints, programs):
        data = serialization.msgpack_serialize(record())
        (HERE / f"{record.__name__}.msgpack").write_bytes(data)
