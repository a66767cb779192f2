"""Programs, checkpoints and exports made with a released lrnjax keep working."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import lrnjax
from tests import oracle
from tests.released import layers, surface

DATA = pathlib.Path(layers.__file__).parent
FORMATS = list(layers.BY_FORMAT)
# The ONNX example needs more installed, so tests/parity checks it.
COMMANDS = [f"examples/{name}.py" for name in ("train", "train_sharded", "visualize")]
COMMANDS += ["benchmarks", "benchmarks.gpu"]


def load(file):
    parse = json.loads if file.endswith(".json") else serialization.msgpack_restore
    return {name: parse((DATA / name / file).read_bytes()) for name in FORMATS}


SIGNATURES = load("signatures.json")
CHECKPOINTS = load("checkpoints.msgpack")
PROGRAMS = load("programs.msgpack")


def positional(signature):
    return [name for name, (kind, _) in signature.items() if kind == "POSITIONAL_OR_KEYWORD"]


@pytest.mark.parametrize(("release", "name"), [(f, n) for f in FORMATS for n in SIGNATURES[f]])
def test_every_released_call_means_the_same(release, name):
    released, current = SIGNATURES[release][name], surface.signature(name)
    assert positional(current)[: len(positional(released))] == positional(released)
    assert released.keys() <= current.keys()
    for parameter, (kind, default) in current.items():
        if parameter not in released:
            assert default != "required" or kind.startswith("VAR_"), parameter
        elif released[parameter][1] != "required":
            assert default == released[parameter][1], parameter


@pytest.mark.parametrize("command", COMMANDS)
def test_every_released_command_line_parses(command):
    parser = surface.parser(command, DATA.parents[1])
    for line in surface.released_command_lines(command):
        assert parser.parse_known_args(line)[1] == []


@pytest.mark.parametrize("saver", ["linen", "nnx"])
@pytest.mark.parametrize(
    ("release", "name"), [(f, n) for f in FORMATS for n in CHECKPOINTS[f]["linen"]]
)
def test_a_checkpoint_gives_what_it_gave(release, name, saver):
    saved, x = CHECKPOINTS[release][saver][name], CHECKPOINTS[release]["x"]
    layer = layers.BY_FORMAT[release](getattr(lrnjax, saver))[name]
    if saver == "linen":
        start = layer.init(jax.random.key(0), x)
        y = layer.apply(serialization.from_state_dict(start, saved["trained"]), x)
    else:
        start = nnx.to_pure_dict(nnx.state(layer))
        nnx.update(layer, saved["trained"])
        y = layer(x)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), start, saved["start"]
    )
    oracle.assert_close(y, saved["y"])


@pytest.mark.parametrize(("release", "name"), [(f, n) for f in FORMATS for n in PROGRAMS[f]])
def test_an_exported_program_gives_what_it_gave(release, name, needs_native):
    saved = PROGRAMS[release][name]
    exported = jax.export.deserialize(bytearray(saved["program"]))
    assert "lrnjax_native" in exported.mlir_module()
    with jax.enable_x64(name.endswith("float64")), jax.default_device(jax.devices("cpu")[0]):
        for actual, expected in zip(exported.call(*saved["args"]), saved["results"], strict=True):
            assert actual.dtype == expected.dtype
            # Another processor may round a 16-bit result the other way.
            one_step = float(jnp.finfo(actual.dtype).eps) if actual.dtype.itemsize == 2 else None
            oracle.assert_close(actual, expected, one_step)


def test_l2_normalize_still_takes_conv():
    y = lrnjax.l2_normalize(np.float32([3, 4]), implementation="conv")
    oracle.assert_close(y, np.array([0.6, 0.8]))
