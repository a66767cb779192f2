"""The check before a GPU kernel's first use. `native`, given a probe and a fault, stands in."""

import dataclasses
import functools
import socket
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import lrnjax
from lrnjax._core import autodiff, compare, dispatch, first_use, jax_compat
from lrnjax._core.op import Target
from lrnjax._ops.lrn import native
from lrnjax._ops.lrn.api import BACKENDS
from tests import oracle
from tests.family import kernel_calls

pytestmark = pytest.mark.usefixtures("needs_native", "quickly")

X = oracle.random((2, 3, 16))
RIGHT_FORWARD, RIGHT_BACKWARD = native.forward, native.backward
make_example = functools.cache(compare.make_example)  # so that xla's side is compiled only once


def probe(op, x):
    small = jax.ShapeDtypeStruct((4, 8), x.dtype)
    return autodiff.describe(lrnjax.local_response_norm, small, {"size": 4, "alpha": 2.0})[1], small


@pytest.fixture
def checks(monkeypatch):
    """Makes LRN's `native` a checked kernel. Gives the dtype of each check that has been run."""
    run, fault = [], compare.fault
    monkeypatch.setattr(native, "probe", probe, raising=False)
    monkeypatch.setattr(compare, "make_example", make_example)
    monkeypatch.setattr(compare, "fault", lambda *a: run.append(a[2]) or fault(*a))
    first_use._checked.cache_clear()
    dispatch._warn_once.cache_clear()
    return run


def step(x, **kwargs):
    """With the default alpha, at which a wrong window is too small an error to see."""
    y, pullback = jax.vjp(lambda x: lrnjax.local_response_norm(x, **kwargs), x)
    return y, pullback(x)[0]


def lowered(x=X, **kwargs):
    return jax.jit(functools.partial(step, **kwargs)).lower(x)


def does_not_compile(op, x, **options):
    return jax.ffi.ffi_call("no_such_kernel", x)(x), RIGHT_FORWARD(op, x, **options)[1]


def does_not_trace(op, x, **options):
    raise NotImplementedError("no such layout")


def does_not_run(op, x, **options):
    def launch(x):
        raise RuntimeError("the launch failed")

    return RIGHT_FORWARD(op, jax.pure_callback(launch, x, x), **options)


def shifted(op):
    (window,) = op.windows
    window = dataclasses.replace(window, before=window.after, after=window.before)
    return dataclasses.replace(op, windows=(window,))


def wrong_window(op, x, **options):
    return RIGHT_FORWARD(shifted(op), x, **options)


def wrong_window_backward(op, *args, **options):
    return RIGHT_BACKWARD(shifted(op), *args, **options)


def one_nan(*args, **options):
    dop, dx = RIGHT_BACKWARD(*args, **options)
    return dop, dx.at[-1, -1].set(jnp.nan)


@pytest.mark.parametrize(
    ("function", "broken", "cause"),
    [
        ("forward", does_not_trace, "NotImplementedError: no such layout"),
        ("forward", does_not_compile, "no_such_kernel"),
        ("forward", does_not_run, "JaxRuntimeError"),
        ("forward", wrong_window, "y differs from xla's"),
        ("backward", wrong_window_backward, "dx differs from xla's"),
        ("backward", one_nan, "dx is not finite"),
    ],
)
def test_a_kernel_that_fails_gives_way_to_xla_with_one_warning(
    checks, monkeypatch, caplog, function, broken, cause
):
    monkeypatch.setattr(native, function, broken)
    assert not kernel_calls(lowered())
    with lrnjax.prefer_implementation("native"):
        assert lrnjax.choose_implementation(X, 3).name == "xla"
    choice = lrnjax.choose_implementation(X)
    assert choice.name == "xla" and "failed its check on cpu" in choice.reason
    (warning,) = (r.getMessage() for r in caplog.records if r.name == "lrnjax")
    assert cause in warning and cause in choice.reason and len(checks) == 1


def test_a_right_kernel_is_checked_once_for_each_probe(checks, caplog):
    for program in (lowered(), lowered(size=3), lowered(X.astype(jnp.bfloat16))):
        assert len(kernel_calls(program)) == 2
    assert lrnjax.choose_implementation(X).name == "native"
    assert checks == [jnp.float32, jnp.bfloat16] and not caplog.records


def test_no_check_is_spent_on_a_named_kernel_or_on_one_that_is_passed_over(checks):
    assert len(kernel_calls(lowered(implementation="native"))) == 2
    assert not kernel_calls(lowered(oracle.random((2, 400)), size=301))
    jax.export.export(jax.jit(step))(X)
    assert not checks


def under_a_mesh(f, x, manual=False):
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        f = jax.shard_map(f, out_specs=P("i")) if manual else f
        return jax.jit(f)(jax.device_put(x, P("i")))


def with_guards(f, x):
    """Made for the whole process, so that the check's thread has them too."""
    guards = {"jax_disable_jit": True, "jax_transfer_guard": "disallow", "jax_debug_nans": True}
    x, before = jax.device_put(x), {name: getattr(jax.config, name) for name in guards}
    try:
        for name, value in guards.items():
            jax.config.update(name, value)
        return f(x)
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


CONTEXTS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "eager": lambda f, x: f(x),
    "pmap": lambda f, x: jax.pmap(f)(x),
    "explicit mesh": under_a_mesh,
    "shard_map": functools.partial(under_a_mesh, manual=True),
    "guards": with_guards,
}


@pytest.mark.parametrize(
    ("context", "right"), [*((name, True) for name in CONTEXTS), ("eager", False), ("pmap", False)]
)
def test_the_check_runs_in_any_context(checks, monkeypatch, context, right):
    shapes = []

    def forward(op, x, **options):
        shapes.append(x.shape)
        return (RIGHT_FORWARD if right else wrong_window)(op, x, **options)

    monkeypatch.setattr(native, "forward", forward)
    alpha = 1 + list(CONTEXTS).index(context) + right / 2  # a new one, so that no program is reused
    y = CONTEXTS[context](lambda x: lrnjax.local_response_norm(x, 4, alpha=alpha), X)
    oracle.assert_close(y, oracle.lrn(X, 4, alpha=alpha))
    assert len(checks) == 1 and len(shapes) == 1 + right  # the probe, and then the call itself


def choose(target, name=None, required=False):
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    call = dispatch.LocalCall(probe(None, x)[0], x, target)
    return dispatch.choose(call, dispatch.Request(BACKENDS, name, required), warn=True)


@pytest.mark.parametrize("kind", [None, "another kind"])
def test_for_an_absent_device_only_a_named_kernel_runs(checks, caplog, kind):
    target = Target("cpu", kind)
    for choice in (choose(target), choose(target, "native")):
        assert choice.name == "xla" and "is absent" in choice.reason
    assert choose(target, "native", required=True).name == "native"
    assert not checks and not caplog.records


def test_among_devices_of_several_kinds_even_a_named_kernel_is_refused(checks, monkeypatch):
    devices = [*jax.devices("cpu"), types.SimpleNamespace(device_kind="another kind")]
    monkeypatch.setattr(jax_compat, "devices_of", lambda platform: devices)
    assert not kernel_calls(lowered()) and not checks
    assert "which of another kind and cpu" in lrnjax.choose_implementation(X).reason
    with pytest.raises(ValueError, match="which of another kind and cpu.*CUDA_VISIBLE_DEVICES"):
        lowered(implementation="native")


HOST = """
import sys
import jax
import lrnjax
from lrnjax._ops.lrn import native

port, process = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_cpu_collectives_implementation", None)  # the check must need none
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, int(process), **options)
probes = []
native.probe = lambda op, x: probes.append(x) or (op, x)
x = jax.ShapeDtypeStruct((4, 8), "float32")
print(jax.device_count() > jax.local_device_count(), end=" ")
print(lrnjax.choose_implementation(x).name, len(probes))
"""


@pytest.mark.slow
def test_each_process_of_a_job_checks_a_device_of_its_own():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    commands = [[sys.executable, "-c", HOST, port, process] for process in "01"]
    hosts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        assert [host.communicate(timeout=120)[0] for host in hosts] == ["True native 1\n"] * 2
    finally:
        for host in hosts:
            host.kill()


def pool_example(**settings):
    x = jax.ShapeDtypeStruct((2, 9, 9, 16), "float32")
    backends, op = autodiff.describe(lrnjax.local_response_norm_pool, x, {"alpha": 2.0} | settings)
    return backends["native"], compare.make_example(
        backends["xla"], op, x.shape, jax.devices("cpu")[0]
    )


def test_a_right_pool_passes_on_an_input_full_of_near_ties(monkeypatch):
    """In the first image every pixel is the same but for its last bits, so rounding decides."""
    x = compare.random_input((2, 9, 9, 16))
    x[0] = x[0, 0, 0] * (1 + np.random.default_rng(0).integers(0, 4, x[0].shape) * 2.0**-23)
    monkeypatch.setattr(compare, "random_input", lambda shape: x)
    kernel, example = pool_example()
    assert compare.fault(kernel, example, "float32") is None
    assert (example.g[1] != 0).mean() > 0.95  # an ordinary image is still checked
    assert (example.g[0] != 0).mean() < 0.5


def test_a_pool_that_takes_the_last_of_equal_maxima_fails(monkeypatch):
    kernel, example = pool_example(pool_first=True)
    right = kernel.forward

    def from_the_end(op, x, **options):
        y, (winner, pooled) = right(op, jnp.flip(x, (1, 2)), **options)
        y, winner, pooled = (jnp.flip(v, (1, 2)) for v in (y, 8 - winner, pooled))
        return y, (winner, pooled)

    monkeypatch.setattr(kernel, "forward", from_the_end)
    assert "dx differs" in compare.fault(kernel, example, "float32")
