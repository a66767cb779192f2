"""Checkpoints and exported programs made with a released lrnjax keep working."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import lrnjax
from tests import oracle
from tests.released import layers

DATA = pathlib.Path(layers.__file__).parent
FORMATS = list(layers.BY_FORMAT)


def load(file):
    return {f: serialization.msgpack_restore((DATA / f / file).read_bytes()) for f in FORMATS}


CHECKPOINTS = load("checkpoints.msgpack")
PROGRAMS = load("programs.msgpack")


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
