"""Which implementation runs, read from the lowered program."""

import functools
import inspect
import types

import jax
import numpy as np
import pytest

import lrnjax
from lrnjax import _cpu
from lrnjax._core import dispatch
from lrnjax._core.op import Missing
from lrnjax._ops.choice import FUNCTIONS
from tests.support import run_python

X = jax.ShapeDtypeStruct((4, 30, 30, 32), "float32")
MARKS = {"native": "@lrnjax_native", "conv": "stablehlo.convolution", "pallas": "@mosaic_gpu"}


def what_runs(platform="cpu", **kwargs):
    """The implementation in the forward pass, which the backward pass must share."""
    names = set()
    for f, args in [(lrnjax.local_response_norm, [X]), (lrnjax.local_response_norm_grad, [X, X])]:
        traced = jax.jit(functools.partial(f, **kwargs)).trace(*args)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        names.update([name for name, mark in MARKS.items() if mark in text] or ["xla"])
    (name,) = names
    return name


@pytest.mark.parametrize(("name", "platform"), [("conv", "cuda"), ("conv", "tpu"), ("xla", "cpu")])
def test_a_named_plain_implementation_lowers_for_any_platform(name, platform):
    assert what_runs(platform, implementation=name) == name


@pytest.mark.usefixtures("needs_native")
@pytest.mark.parametrize(
    ("platform", "kwargs", "name", "reason"),
    [
        ("cpu", {}, "native", "fused kernel for cpu"),
        ("cpu", {"axis": (1, 2)}, "native", "fused kernel for cpu"),
        ("cpu", {"axis": (1, 2), "size": 21}, "xla", "slower for a window of 441"),
        ("cpu", {"axis": (1, 2, 3)}, "xla", "at most 2 axes"),
        ("tpu", {}, "xla", "not native, as it runs on a CPU, and this call is for tpu"),
        ("rocm", {}, "xla", "not pallas, as it needs an NVIDIA GPU"),
    ],
)
def test_none_takes_what_it_says(platform, kwargs, name, reason):
    choice = lrnjax.choose_implementation(X, platform=platform, **kwargs)
    assert choice.name == what_runs(platform, **kwargs) == name
    assert reason in choice.reason


@pytest.mark.usefixtures("needs_native")
def test_a_named_kernel_runs_even_where_it_is_slower():
    assert what_runs(axis=(1, 2), size=21, implementation="native") == "native"


@pytest.mark.usefixtures("needs_native")
@pytest.mark.parametrize(("axis", "name"), [(-1, "native"), ((1, 2), "native"), ((1, 3), "xla")])
def test_l2_normalize(axis, name):
    traced = jax.jit(functools.partial(lrnjax.l2_normalize, axis=axis)).trace(X)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert (MARKS["native"] in text) == (name == "native")
    choice = lrnjax.choose_implementation(X, axis=axis, function="l2_normalize", platform="cpu")
    assert choice.name == name


@pytest.mark.parametrize(("name", "platform"), [("native", "cuda"), ("pallas", "cpu")])
def test_a_named_kernel_never_falls_back(name, platform):
    with pytest.raises(ValueError, match=f"'{name}' cannot run this call: .* is for {platform}"):
        what_runs(platform, implementation=name)


def test_a_function_refuses_a_back_end_that_it_lacks():
    with pytest.raises(ValueError, match="'conv' cannot run this call: this function has only"):
        lrnjax.global_response_norm(np.ones((1, 2, 2, 3)), 1.0, 1.0, implementation="conv")


@pytest.mark.usefixtures("needs_native")
@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        ("local_response_norm_pool", {"relu": True}, "native"),
        ("local_response_norm_pool", {"window_shape": (2, 2, 2), "strides": 2}, "xla"),
        ("divisive_norm", {"weights": np.ones(3)}, "native"),
        ("divisive_norm", {"weights": np.ones((2, 2, 2)), "axis": (1, 2, 3)}, "xla"),
        ("global_response_norm", {"gamma": np.ones(32), "beta": np.ones(32)}, "native"),
    ],
)
def test_asking_about_the_other_functions(function, arguments, name):
    choice = lrnjax.choose_implementation(X, function=function, platform="cpu", **arguments)
    traced = jax.jit(functools.partial(getattr(lrnjax, function), **arguments)).trace(X)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert choice.name == name and (MARKS["native"] in text) == (name == "native")


@pytest.mark.usefixtures("needs_native")
def test_the_functions_own_arguments_go_by_position_too():
    ask = functools.partial(lrnjax.choose_implementation, X, platform="cpu")
    assert ask(3, axis=(1, 2)).name == "native" and ask(21, axis=(1, 2)).name == "xla"
    assert ask(X, 3, axis=(1, 2), function="local_response_norm_grad").name == "native"
    assert ask(X, 21, axis=(1, 2), function="local_response_norm_grad").name == "xla"
    assert ask(np.ones(3), function="divisive_norm").name == "native"
    weights = jax.ShapeDtypeStruct((2, 2, 2), "float32")
    assert ask(weights=weights, axis=(1, 2, 3), function="divisive_norm").name == "xla"


def test_another_functions_arguments_are_refused():
    with pytest.raises(TypeError, match=r"l2_normalize\(\) got an unexpected keyword .*'alpha'"):
        lrnjax.choose_implementation(X, alpha=2.0, function="l2_normalize")
    with pytest.raises(TypeError, match=r"divisive_norm\(\) missing .*'weights'"):
        lrnjax.choose_implementation(X, function="divisive_norm")


def test_every_function_with_an_implementation_can_be_asked_about():
    public = dict(inspect.getmembers(lrnjax, inspect.isfunction))
    takes_one = [
        n for n, f in public.items() if "implementation" in inspect.signature(f).parameters
    ]
    assert {name: public[name] for name in takes_one} == FUNCTIONS


@pytest.mark.usefixtures("needs_native")
def test_a_preference_applies_where_it_can_and_a_named_implementation_wins():
    with lrnjax.prefer_implementation("conv"):
        assert what_runs() == lrnjax.choose_implementation(X).name == "conv"
        assert what_runs(implementation="native") == "native"
        with lrnjax.prefer_implementation(None):
            assert what_runs() == "native"
    with lrnjax.prefer_implementation("pallas"):
        assert what_runs() == "native"
    with lrnjax.prefer_implementation("native"):
        assert what_runs(axis=(1, 2), size=21) == "native"  # though it is slower
        assert what_runs(axis=(1, 2, 3)) == what_runs("tpu") == "xla"
    with pytest.raises(ValueError, match="name must be one of None, 'native'.*got 'cudnn'"):
        lrnjax.prefer_implementation("cudnn")


def test_a_preference_is_part_of_jits_cache_key():
    traces = []
    f = jax.jit(lambda x: traces.append(1) or lrnjax.local_response_norm(x))
    for name in ("conv", "xla", "conv"):
        with lrnjax.prefer_implementation(name):
            f(np.ones(8, np.float32))
            assert (MARKS["conv"] in f.lower(np.ones(8, np.float32)).as_text()) == (name == "conv")
    assert len(traces) == 2


def test_a_bad_preference_from_the_environment_is_named(monkeypatch):
    monkeypatch.setattr(dispatch, "_preference", types.SimpleNamespace(value="cudnn"))
    with pytest.raises(ValueError, match="LRNJAX_IMPLEMENTATION must be one of None, 'native'"):
        lrnjax.choose_implementation(X)


def test_without_the_library_xla_serves_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(_cpu, "_library", lambda: Missing("it was not built"))
    dispatch._warn_once.cache_clear()
    with lrnjax.prefer_implementation("xla"):
        assert what_runs(size=7) == "xla"
    assert what_runs(size=7, implementation="xla") == what_runs("tpu", size=7) == "xla"
    assert not caplog.records
    assert what_runs(size=7) == what_runs(size=9) == "xla"
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "it was not built" in record.getMessage()
    with pytest.raises(ValueError, match="it was not built"):
        what_runs(size=7, implementation="native")


@pytest.mark.slow
def test_importing_reads_the_environment_but_loads_no_flax_and_starts_no_back_end():
    code = """if True:
        import sys, jax, lrnjax
        print([name for name in ("flax", "jax.experimental.pallas") if name in sys.modules])
        jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
        print(len(jax.devices("cpu")), lrnjax.linen.LocalResponseNorm.__name__)
        print(lrnjax.choose_implementation(jax.ShapeDtypeStruct((8,), "float32")).name)
    """
    assert run_python(code, LRNJAX_IMPLEMENTATION="conv ") == "[]\n3 LocalResponseNorm\nconv\n"
