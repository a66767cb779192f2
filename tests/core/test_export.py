"""`jax.export` and the persistent compilation cache, each read back in another process."""

import json
import pickle

import jax
import numpy as np
import pytest
from jax import P, export
from jax.sharding import AxisType

import lrnjax
from tests import oracle
from tests.family import (
    CASES,
    CORE,
    SMALL,
    arguments,
    assert_all_close,
    expected_step,
    function,
    with_gradients,
)
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("quickly")

PLATFORMS = ("cpu", "cuda", "tpu")

LOAD = """
import pathlib, pickle, sys
sys.modules["lrnjax"] = None  # so that importing it fails
import jax

def step(serialized, x, p, g):
    def run(x, p, g):
        results, pullback = jax.vjp(jax.export.deserialize(serialized).call, x, p)
        return results, *pullback(g)
    return jax.device_get(jax.jit(run)(x, p, g))

path = pathlib.Path(sys.argv[1])
path.write_bytes(pickle.dumps([step(*call) for call in pickle.loads(path.read_bytes())]))
"""


def symbolic(spec):
    return jax.ShapeDtypeStruct(export.symbolic_shape(spec, like=SMALL), "float32")


@pytest.mark.slow
def test_symbolic_shapes_and_their_gradients_load_without_lrnjax(tmp_path):
    names, calls = ["across", "pool", "l2_and_norm", "divisive", "grn", "spatial_gdn", "lcn"], []
    for name in names:
        # The height of the pool's cotangent must be solvable from that of x.
        x = symbolic("b, 2 * h + 1, w, _" if name == "pool" else "b, h, w, _")
        platforms = PLATFORMS if name in CORE else None
        exporter = export.export(jax.jit(function(name, None)), platforms=platforms)
        exported = exporter(x, CASES[name].parameters)
        calls.append((exported.serialize(vjp_order=1), *arguments(name, SMALL)))
    path = tmp_path / "calls"
    path.write_bytes(pickle.dumps(calls))
    run_python(LOAD, path, XLA_FLAGS="--xla_backend_optimization_level=0")  # as `QUICKLY` does
    for name, results in zip(names, pickle.loads(path.read_bytes()), strict=True):
        assert_all_close(results, expected_step(name, SMALL))


def test_none_leaves_the_kernel_out_of_an_export_only(needs_native):
    step = jax.jit(with_gradients(function("across", None)))
    args = jax.device_put(arguments("across", SMALL), jax.devices("cpu")[0])
    assert "lrnjax_native" in step.lower(*args).as_text()
    assert "custom_call" not in export.export(step, platforms=["cpu"])(*args).mlir_module()
    assert "lrnjax_native" in step.lower(*args).as_text()


def test_a_named_kernel_is_exported_only_if_allowed(needs_native):
    step = jax.jit(with_gradients(function("across", "native")))
    x, p, g = jax.device_put(arguments("across", SMALL), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="lrnjax_native"):
        export.export(step, platforms=["cpu"])(x, p, g)
    allowed = [export.DisabledSafetyCheck.custom_call("lrnjax_native")]
    exported = export.export(step, platforms=["cpu"], disabled_checks=allowed)(x, p, g)
    assert_all_close(exported.call(x, p, g), expected_step("across", SMALL))
    with pytest.raises(ValueError, match="this call is for cuda"):
        export.export(step, platforms=("cpu", "cuda"), disabled_checks=allowed)(x, p, g)
    with pytest.raises(ValueError, match="needs a static shape"):
        batch = symbolic("b, ...")
        export.export(step, platforms=["cpu"], disabled_checks=allowed)(batch, p, batch)


@pytest.mark.parametrize(
    ("kind", "spec"), [(AxisType.Explicit, P(None, "i")), (AxisType.Auto, P("i"))]
)
def test_a_sharded_call(kind, spec):
    mesh, x = jax.make_mesh((2,), ("i",), (kind,)), oracle.random((4, 8))
    f = jax.jit(lambda x: lrnjax.local_response_norm(x, alpha=2.0))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, spec)
        exported = export.export(f, platforms=PLATFORMS)(sharded)
        y = exported.call(sharded)
    assert exported.nr_devices == 2 and "lrnjax_native" not in exported.mlir_module()
    oracle.assert_close(y, oracle.lrn(x, alpha=2.0))


def test_an_exported_kernel_under_an_automatic_mesh(needs_native):
    """The program was made for one device, so nothing in it says how to split the call."""
    x = oracle.random((4, 8))
    f = jax.jit(lambda x: lrnjax.local_response_norm(x, alpha=2.0, implementation="native"))
    allowed = [export.DisabledSafetyCheck.custom_call("lrnjax_native")]
    exported = export.export(f, platforms=["cpu"], disabled_checks=allowed)(x)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    split = jax.device_put(x, jax.NamedSharding(mesh, P("i")))
    oracle.assert_close(jax.jit(exported.call)(split), oracle.lrn(x, alpha=2.0))


TRAIN = """
import collections, json, sys
import jax, numpy as np
import lrnjax

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))

def loss(x, alpha):
    y = lrnjax.l2_normalize(lrnjax.local_response_norm(x, alpha=alpha))
    return y[:, 0].sum()

x = np.linspace(1, 2, 32, dtype=np.float32).reshape(4, 8)
step = jax.jit(jax.grad(loss, (0, 1)))
slopes = [float(step(x, 2.0)[1])]
for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,))):
        slopes.append(float(step(jax.device_put(x, jax.P("i")), 2.0)[1]))
print(json.dumps([events["cache_hits"], events["cache_misses"], slopes]))
"""


@pytest.mark.slow
def test_the_compilation_cache_hits_in_a_second_process(tmp_path):
    first, second = (json.loads(run_python(TRAIN, tmp_path, PYTHONHASHSEED=s)) for s in "12")
    assert first[:2] == [0, 3] and second[:2] == [3, 0]
    assert first[2] == second[2]
