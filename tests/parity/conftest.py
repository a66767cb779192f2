"""Live frameworks as fixtures. A missing one is a skip, or a failure when CI is set."""

import importlib
import importlib.util
import os
import sys
import types
import warnings

import jax
import numpy as np
import pytest

# onnxruntime and OpenVINO both report to their makers from the moment they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def locate(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return spec


def framework(name):
    @pytest.fixture(scope="session", name=name)
    def fixture():
        locate(name)
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)

    return fixture


jax2onnx = framework("jax2onnx")
onnx = framework("onnx")
onnxruntime = framework("onnxruntime")
openvino = framework("openvino")
paddle = framework("paddle")
sklearn = framework("sklearn")
tensorflow = framework("tensorflow")
torch = framework("torch")


@pytest.fixture(scope="session")
def timm_grn(torch):
    """timm's own layer, loaded from its file, because `import timm` needs torchvision."""
    (root,) = locate("timm").submodule_search_locations
    spec = importlib.util.spec_from_file_location("timm_grn", f"{root}/layers/grn.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.GlobalResponseNorm


@pytest.fixture(scope="session")
def compressai_gdn(torch):
    """CompressAI's own module, without its packages' `__init__`, which need a dozen others."""
    (root,) = locate("compressai").submodule_search_locations
    with pytest.MonkeyPatch.context() as patch:
        for name, path in [("compressai", root), ("compressai.layers", f"{root}/layers")]:
            package = types.ModuleType(name)
            package.__path__ = [path]
            patch.setitem(sys.modules, name, package)
        return importlib.import_module("compressai.layers.gdn")


@pytest.fixture
def sample():
    """Makes an input, a quarter of it zeros, and a cotangent."""

    def make(shape=(2, 9, 6, 7), scale=2.0):
        rng = np.random.default_rng(0)
        x, g = rng.standard_normal((2, *shape), np.float32)
        return x * np.float32(scale) * (rng.random(shape) > 0.25), g

    return make


@pytest.fixture
def close():
    def check(actual, expected):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        atol = 1e-6 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol, equal_nan=False)

    return check


@pytest.fixture
def agree(close):
    """Checks `function(x, **settings)` and its gradient against a framework's `y` and `dx`."""

    def check(function, settings, x, g, y, dx):
        actual, vjp = jax.vjp(lambda x: function(x, **settings), x)
        close(actual, y)
        close(vjp(g)[0], dx)

    return check
