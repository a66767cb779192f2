"""Checkpoints and exported programs made with a released lrnjax keep working."""

import functools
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


@functools.cache
def built(release, api):
    return layers.BY_FORMAT[release](getattr(lrnjax, api))


@pytest.mark.parametrize("saver", ["linen", "nnx"])
@pytest.mark.parametrize(
    ("release", "name"), [(f, n) for f in FORMATS for n in CHECKPOINTS[f]["linen"]]
)
def test_a_checkpoint_gives_what_it_gave(release, name, saver):
    saved, x = CHECKPOINTS[release][saver][name], CHECKPOINTS[release]["x"]
    layer = built(release, saver)[name]
    if saver == "linen":
        start = layer.init(jax.random.key(0), x)
        y = layer.apply(serialization.from_state_dict(start, saved["trained"]), x)
    else:
        layer = nnx.clone(layer)
        start = nnx.to_pure_dict(nnx.state(layer))
        nnx.update(layer, saved["trained"])
        y = layer(x)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), start, saved["start"]
    )
    oracle.assert_close(y, saved["y"])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("release", FORMATS)
def test_exported_programs_give_what_they_gave(release, x64, needs_native):
    saved = {n: p for n, p in PROGRAMS[release].items() if n.endswith("float64") == x64}
    exported = {n: jax.export.deserialize(bytearray(p["program"])) for n, p in saved.items()}
    assert exported and all("lrnjax_native" in e.mlir_module() for e in exported.values())

    @jax.jit
    def call_each(args):
        return {name: e.call(*args[name]) for name, e in exported.items()}

    with jax.enable_x64(x64), jax.default_device(jax.devices("cpu")[0]):
        results = call_each({name: p["args"] for name, p in saved.items()})
    for name, program in saved.items():
        for actual, expected in zip(results[name], program["results"], strict=True):
            assert actual.dtype == expected.dtype, name
            # Another processor may round a 16-bit result the other way.
            one_step = float(jnp.finfo(actual.dtype).eps) if actual.dtype.itemsize == 2 else None
            try:
                oracle.assert_close(actual, expected, one_step)
            except AssertionError as error:
                error.add_note(f"in the program {name}")
                raise
