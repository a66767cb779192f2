"""Each convention against its framework's own definition, written out in float64."""

import functools
import inspect
import math
import subprocess
import sys

import jax
import numpy as np
import pytest

import lrnjax
import lrnjax.linen
import lrnjax.nnx
from lrnjax import conventions
from tests.family import QUICKLY


def squares(x, axes, first, last):
    """The sum of x² over offsets `first` to `last` along each of `axes`, clipped to the array."""
    total = x * x
    for axis in axes:
        rows = np.moveaxis(total, axis, 0)
        sums = [rows[max(0, c + first) : c + last + 1].sum(0) for c in range(len(rows))]
        total = np.moveaxis(np.stack(sums), 0, axis)
    return total


# Each definition has its framework's argument names, order and defaults.


def alexnet_paper(x):
    return x / (2 + 1e-4 * squares(x, [-1], -2, 2)) ** 0.75


def bigdl(x, size=5, alpha=1.0, beta=0.75, k=1.0, format="NCHW"):
    half = (size - 1) // 2
    return x / (k + alpha / size * squares(x, [format.index("C")], -half, half)) ** beta


def bigdl_within_channel(x, size=5, alpha=1.0, beta=0.75):
    pad = (size - 1) // 2
    average = squares(x, [-2, -1], -pad, pad) / (size * size)
    return x * (1 + alpha * average) ** -beta


def caffe(x, local_size=5, alpha=1.0, beta=0.75, k=1.0, norm_region="ACROSS_CHANNELS"):
    pad = (local_size - 1) // 2
    if norm_region == "WITHIN_CHANNEL":
        return x * (1 + alpha / local_size**2 * squares(x, [2, 3], -pad, pad)) ** -beta
    return x * (k + alpha / local_size * squares(x, [1], -pad, pad)) ** -beta


def caffe2(x, size, alpha, beta, bias=1.0, order="NCHW"):
    pad = (size - 1) // 2
    return x * (bias + alpha / size * squares(x, [order.index("C")], -pad, size - 1 - pad)) ** -beta


def chainer(x, n=5, k=2.0, alpha=1e-4, beta=0.75):
    return x / (k + alpha * squares(x, [1], -(n // 2), n // 2)) ** beta


def cuda_convnet(x, size, scale, pow, min_div=1.0, *, axis):
    start = -(size // 2)
    return x * (min_div + scale / size * squares(x, [axis], start, start + size - 1)) ** -pow


def cuda_convnet_within_channel(x, size, scale, pow, min_div=1.0, *, axis):
    start = -(size // 2)
    return x * (min_div + scale / size**2 * squares(x, axis, start, start + size - 1)) ** -pow


def cudnn(x, n=5, alpha=1e-4, beta=0.75, k=2.0):
    behind = math.floor((n - 1) / 2)
    return x / (k + alpha / n * squares(x, [1], -behind, n - behind - 1)) ** beta


def matconvnet(x, n=5, kappa=1.0, alpha=0.0001 / 5, beta=0.75):
    total = squares(x, [2], -math.floor((n - 1) / 2), math.ceil((n - 1) / 2))
    return x / (kappa + alpha * total) ** beta


def matlab(x, windowChannelSize, Alpha=1e-4, Beta=0.75, K=2.0):
    ss = squares(
        x, [2], -math.floor((windowChannelSize - 1) / 2), math.floor(windowChannelSize / 2)
    )
    return x / (K + Alpha * ss / windowChannelSize) ** Beta


def mxnet(x, nsize, alpha=1e-4, beta=0.75, knorm=2.0):
    return x * (squares(x, [1], -(nsize // 2), nsize // 2) * alpha / nsize + knorm) ** -beta


def onnx(x, size, alpha=1e-4, beta=0.75, bias=1.0):
    total = squares(x, [1], -math.floor((size - 1) / 2), math.ceil((size - 1) / 2))
    return x / (bias + alpha / size * total) ** beta


def openvino(x, axes, alpha=1.0, beta=0.5, bias=1.0, size=5):
    half = (size - 1) // 2
    return x / (bias + alpha / size ** len(axes) * squares(x, axes, -half, half)) ** beta


def paddle(x, n=5, k=2.0, alpha=1e-4, beta=0.75, data_format="NCHW"):
    axis = 3 if data_format == "NHWC" else 1
    return x / (k + alpha * squares(x, [axis], -(n // 2), n // 2)) ** beta


def paddle_functional(x, size, alpha=1e-4, beta=0.75, k=1.0, data_format="NCHW"):
    average = squares(x, [data_format.index("C")], -(size // 2), (size - 1) // 2) / size
    return x / (alpha * average + k) ** beta


def tensorflow(x, depth_radius=5, bias=1.0, alpha=1.0, beta=0.5):
    return x / (bias + alpha * squares(x, [3], -depth_radius, depth_radius)) ** beta


def torch(x, size, alpha=1e-4, beta=0.75, k=1.0):
    return x / (squares(x, [1], -(size // 2), (size - 1) // 2) / size * alpha + k) ** beta


# The first call of each is the shortest that the framework takes, so it tests the defaults.
CALLS = {
    alexnet_paper: [()],
    bigdl: [(), (3, 0.7, 0.6, 1.5, "NHWC")],
    bigdl_within_channel: [(), (3, 0.7, 0.6)],
    caffe: [(), (3, 0.7, 0.6, 1.5), (3, 0.7, 0.6, 1e3, "WITHIN_CHANNEL")],
    caffe2: [(5, 0.7, 0.6), (4, 0.7, 0.6, 1.5, "NHWC")],
    chainer: [(), (3, 1.5, 0.7, 0.6)],
    cuda_convnet: [(5, 0.7, 0.6), (4, 0.7, 0.6, 1.5)],
    cuda_convnet_within_channel: [(3, 0.7, 0.6), (4, 0.7, 0.6, 1.5)],
    cudnn: [(), (4, 0.7, 0.6, 1.5)],
    matconvnet: [(), (4, 1.5, 0.7, 0.6)],
    matlab: [(5,), (4, 0.7, 0.6, 1.5)],
    mxnet: [(5,), (3, 0.7, 0.6, 1.5)],
    onnx: [(5,), (4, 0.7, 0.6, 1.5)],
    openvino: [([1],), ([], 0.7, 0.6, 1.5, 4), ([1], 0.7, 0.6, 1.5, 4), ([2, 3], 0.7, 0.6, 1.5, 4)],
    paddle: [(), (3, 1.5, 0.7, 0.6, "NHWC"), (3, 1.5, 0.7, 0.6, "AnyLayout")],
    paddle_functional: [(5,), (4, 0.7, 0.6, 1.5, "NHWC")],
    tensorflow: [(), (1, 1.5, 0.7, 0.6), (0, 1.5, 0.7, 0.6)],
    torch: [(5,), (4, 0.7, 0.6, 1.5)],
}
EVERY_CALL = [
    pytest.param(definition, args, id=f"{definition.__name__}{args}")
    for definition, calls in CALLS.items()
    for args in calls
]


def convention(definition):
    return getattr(conventions, definition.__name__)


def required(definition):
    axes = {cuda_convnet: 1, cuda_convnet_within_channel: (2, 3)}
    return {"axis": axes[definition]} if definition in axes else {}


def assert_matches(settings, definition, shape):
    rng = np.random.default_rng(0)
    # Large enough for the window to dominate the scale, even at a default alpha of 2e-5.
    x = (rng.standard_normal(shape) * 2 / math.sqrt(settings["alpha"])).astype(np.float32)
    g = rng.standard_normal(shape).astype(np.float32)

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def run(x, g):
        y, vjp = jax.vjp(lambda x: lrnjax.local_response_norm(x, **settings), x)
        return y, *vjp(g), lrnjax.local_response_norm_grad(x, g, **settings)

    y, *gradients = run(x, g)
    np.testing.assert_allclose(y, definition(x.astype(np.float64)), rtol=1e-5)

    # A complex step gives the definition's derivative along a direction, to full precision.
    for dx in gradients:
        for direction in rng.standard_normal((4, *shape)):
            terms = g * definition(x + 1e-30j * direction).imag * 1e30
            error = np.sum(np.asarray(dx) * direction) - terms.sum()
            assert abs(error) < 1e-5 * np.linalg.norm(terms)


def test_every_convention_is_covered():
    public = {
        name
        for name, value in inspect.getmembers(conventions, inspect.isfunction)
        if value.__module__ == conventions.__name__
    }
    assert (
        public
        == set(conventions.__all__) - {"Settings"}
        == {definition.__name__ for definition in CALLS}
    )


@pytest.mark.parametrize(("definition", "args"), EVERY_CALL)
def test_output_and_gradient(definition, args):
    extra = required(definition)
    settings = convention(definition)(*args, **extra)
    assert_matches(settings, lambda x: definition(x, *args, **extra), (2, 7, 6, 8))


@pytest.mark.parametrize("data_format", ["NCL", "NLC", "NCDHW", "NDHWC"])
def test_paddle_functional_ranks(data_format):
    args = (4, 0.7, 0.6, 1.5, data_format)
    shape = (2, 6, 3, 2, 5)[: len(data_format)]
    settings = conventions.paddle_functional(*args)
    assert_matches(settings, lambda x: paddle_functional(x, *args), shape)


@pytest.mark.parametrize("definition", CALLS)
def test_argument_names_and_defaults(definition):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        positional = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        return [(p.name, p.default) for p in positional if p.name not in ("x", "name")]

    assert arguments(convention(definition)) == arguments(definition)


@pytest.mark.parametrize(("definition", "args"), EVERY_CALL)
def test_axis_overrides_the_layout_and_nothing_else(definition, args):
    settings = convention(definition)(*args, **required(definition))
    given, expected = ([1, 2], (1, 2)) if isinstance(settings["axis"], tuple) else (0, 0)
    assert convention(definition)(*args, axis=given) == settings | {"axis": expected}


@pytest.mark.parametrize(("definition", "args"), EVERY_CALL)
def test_settings_are_plain_values_that_the_layers_take(definition, args):
    settings = convention(definition)(*args, **required(definition))
    assert list(settings) == ["size", "alpha", "beta", "k", "axis", "reduction", "before"]
    assert {type(value) for value in settings.values()} <= {int, float, str, tuple}
    for layer in (lrnjax.linen.LocalResponseNorm, lrnjax.nnx.LocalResponseNorm):
        built = layer(**settings)
        assert {name: getattr(built, name) for name in settings} == settings


@pytest.mark.parametrize(("definition", "args"), EVERY_CALL)
def test_the_fused_lrn_pool_takes_every_row_across_channels(definition, args):
    settings = convention(definition)(*args, **required(definition))
    if isinstance(settings["axis"], int):
        settings |= {"axis": 1}
        x = jax.ShapeDtypeStruct((2, 6, 7, 7), "float32")
        layer = lrnjax.nnx.LocalResponseNormPool(**settings)
        for f in (layer, lambda x: lrnjax.local_response_norm_pool(x, **settings)):
            assert jax.eval_shape(lambda x, f=f: f(x), x).shape == (2, 6, 3, 3)
    else:
        with pytest.raises(TypeError, match="axis must be an integer"):
            lrnjax.nnx.LocalResponseNormPool(**settings)


@pytest.mark.parametrize(("definition", "args"), EVERY_CALL)
@pytest.mark.parametrize(
    "as_float", [float, np.float32, lambda n: np.array(float(n)), jax.numpy.float32]
)
def test_every_row_takes_whole_floats(definition, args, as_float):
    def translate(whole):
        converted = jax.tree.map(lambda v: whole(v) if isinstance(v, int) else v, args)
        return convention(definition)(*converted, **required(definition))

    assert repr(translate(as_float)) == repr(translate(int))
    if any(isinstance(v, int) for v in jax.tree.leaves(args)):
        with pytest.raises(TypeError, match=r"must be an integer, got .*\.5"):
            translate(lambda n: as_float(n) + 0.5)


@pytest.mark.parametrize(
    ("call", "plain"),
    [
        ("caffe(3, norm_region=1)", "caffe(3, norm_region='WITHIN_CHANNEL')"),
        ("caffe(3, k=2, norm_region=0, engine='CAFFE', name='norm1')", "caffe(3, k=2)"),
        ("caffe(3, k=2, norm_region=1, engine=1)", "caffe(3, norm_region=1)"),
        ("caffe(3, k=2, norm_region=1, engine=2)", "caffe(3, norm_region=1) | {'k': 2}"),
        ("caffe2(3, 1, 1, order=b'NHWC', engine='CUDNN', name='n')", "caffe2(3, 1, 1, axis=-1)"),
        ("tensorflow(depth_radius=4.0, name='n')", "tensorflow() | {'size': 9, 'before': 4}"),
        ("tensorflow(2, 1, 1, 0.5, 'n')", "tensorflow(radius=2)"),
        ("cuda_convnet(5, 1, 1, minDiv=2, axis=0)", "cuda_convnet(5, 1, 1, min_div=2, axis=0)"),
        (
            "cuda_convnet(5, 1, 1, channels=64, inputs='conv1', blocked='false', axis=0)",
            "cuda_convnet(5, 1, 1, axis=0)",
        ),
        (
            "cuda_convnet_within_channel(3, 1, 1, minDiv=2, channels=64, axis=(1, 2))",
            "cuda_convnet_within_channel(3, 1, 1, 2, axis=(1, 2))",
        ),
        ("cudnn(lrnN=4, lrnAlpha=0.5, lrnBeta=0.6, lrnK=3)", "cudnn(4, 0.5, 0.6, 3)"),
        ("bigdl(data_format='NHWC', bigdl_type='float')", "bigdl(format='NHWC')"),
        ("bigdl_within_channel(bigdl_type='float')", "bigdl_within_channel()"),
        ("matconvnet(param=[[3.0, 2.0, 0.5, 0.6]], name='n')", "matconvnet(3, 2, 0.5, 0.6)"),
        ("matlab(5, K=1, Name='norm1')", "onnx(5, name='n', axis=2)"),
        ("mxnet(5, name='norm1')", "mxnet(5)"),
        ("openvino([], 0.5, size=3, name='n')", "onnx(1, 0.5, 0.5)"),
        ("paddle(name='n')", "paddle()"),
        ("paddle_functional(4, name='n')", "torch(4)"),
    ],
)
def test_the_frameworks_own_spellings(call, plain):
    assert eval(call, vars(conventions)) == eval(plain, vars(conventions))


def test_numpy_arguments_become_python_values():
    settings = conventions.openvino(np.array([2, 3]), np.float32(2), 1, np.int8(1), np.int64(3))
    assert repr(settings) == repr(conventions.openvino((2, 3), 2.0, 1.0, 1.0, 3))


def test_the_two_alexnets_differ():
    x = np.full(5, 100, np.float32)
    paper = lrnjax.local_response_norm(x, **conventions.alexnet_paper())
    shipped = lrnjax.local_response_norm(x, **conventions.caffe(5, 1e-4, 0.75, axis=-1))
    np.testing.assert_allclose([paper[2], shipped[2]], [100 / 7**0.75, 100 / 2**0.75], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("bigdl", {"size": 4}, ValueError, "size must be odd.*got 4"),
        ("bigdl_within_channel", {"size": 4}, ValueError, "size must be odd"),
        ("caffe", {"local_size": 2}, ValueError, "local_size must be odd"),
        ("caffe", {"local_size": 2, "norm_region": "WITHIN_CHANNEL"}, ValueError, "must be odd"),
        ("chainer", {"n": 4}, ValueError, "n must be odd"),
        ("mxnet", {"nsize": 4}, ValueError, "nsize must be odd"),
        ("paddle", {"n": 4}, ValueError, "n must be odd"),
        ("paddle", {"k": -1}, ValueError, "k must be at least 0"),
        ("paddle", {"alpha": -1}, ValueError, "alpha must be at least 0"),
        ("paddle", {"beta": -1}, ValueError, "beta must be at least 0"),
        ("tensorflow", {"depth_radius": -1}, ValueError, "depth_radius must be at least 0"),
        ("tensorflow", {"depth_radius": 2.5}, TypeError, "depth_radius must be an integer"),
        ("torch", {"size": 0}, ValueError, "size must be at least 1"),
        ("torch", {"size": True}, TypeError, "size must be an integer"),
        ("onnx", {"size": 5, "bias": -1}, ValueError, "bias must be at least 0"),
        ("mxnet", {"nsize": 5, "knorm": math.nan}, ValueError, "knorm must be finite"),
        ("matconvnet", {"kappa": "1"}, TypeError, "kappa must be a real scalar"),
        ("cuda_convnet", {"size": 5, "scale": 1, "pow": 1}, TypeError, "axis"),
        ("cuda_convnet", {"size": 5, "scale": 1, "pow": None, "axis": 0}, TypeError, "pow must be"),
        ("bigdl", {"format": "nhwc", "axis": -1}, ValueError, "format must be one of"),
        ("caffe", {"norm_region": "WITHIN"}, ValueError, "norm_region must be one of"),
        (
            "caffe2",
            {"size": 5, "alpha": 1, "beta": 1, "order": "CHW"},
            ValueError,
            "order must be one of",
        ),
        ("paddle", {"data_format": "NCL"}, ValueError, "data_format must be one of"),
        ("paddle_functional", {"size": 5, "data_format": "HWC"}, ValueError, "data_format must be"),
        ("torch", {"size": 5, "axis": (1, 2)}, ValueError, r"one axis.*got \(1, 2\)"),
        ("torch", {"size": 5, "axis": None}, TypeError, "axis must be an integer"),
        ("caffe", {"norm_region": "WITHIN_CHANNEL", "axis": -1}, ValueError, "2 axes.*got -1"),
        ("bigdl_within_channel", {"axis": (1, 1)}, ValueError, "different axes"),
        ("openvino", {"axes": [1, 1]}, ValueError, "axes must name different"),
        ("openvino", {"axes": [], "size": 0}, ValueError, "size must be at least 1"),
        ("caffe", {"norm_region": 2}, ValueError, r"norm_region must .*_CHANNEL' \(1\), got 2"),
        ("caffe", {"norm_region": True}, TypeError, "norm_region must be an integer"),
        ("caffe", {"engine": "GPU"}, ValueError, "engine must be one of"),
        ("cudnn", {"n": 3, "lrnN": 7}, TypeError, "n and lrnN are the same argument, got 3 and 7"),
        ("cudnn", {"lrnK": -1}, ValueError, "lrnK must be at least 0"),
        ("torch", {"size": math.inf}, TypeError, "size must be an integer"),
        ("matlab", {"windowChannelSize": 3.5}, TypeError, "windowChannelSize must be an integer"),
        ("matconvnet", {"param": [5, 1]}, ValueError, "param must be"),
        ("matconvnet", {"n": 3, "param": [5, 1, 1, 1]}, TypeError, "not both"),
        (
            "cuda_convnet",
            {"size": 4, "scale": 1, "pow": 1, "blocked": True, "axis": 0},
            ValueError,
            "blocked must be False.*reshape",
        ),
        (
            "openvino",
            {"axes": [2, 3], "alpha": 1, "beta": 1, "bias": 1, "size": 3, "axis": 3},
            ValueError,
            "2 ax",
        ),
    ],
)
def test_refusals_use_the_frameworks_names(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(conventions, name)(**arguments)


def test_importing_conventions_imports_no_framework():
    code = "import sys, lrnjax.conventions; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"flax", *conventions.__all__} & set(run.stdout.split())
