"""Each convention against its framework's own definition, written out in float64."""

import inspect
import math
import re

import jax
import numpy as np
import pytest

import lrnjax
from lrnjax import conventions


def squares(x, axes, first, last):
    """The sum of x² over offsets `first` to `last` along each of `axes`, clipped to the array."""
    total = x * x
    for axis in axes:
        rows = np.moveaxis(total, axis, 0)
        sums = [rows[max(0, c + first) : c + last + 1].sum(0) for c in range(len(rows))]
        total = np.moveaxis(np.stack(sums), 0, axis)
    return total


# Each definition has its framework's argument names, order, defaults and layout.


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


def cuda_convnet(x, size, scale, pow, min_div=1.0):
    start = -(size // 2)
    return x * (min_div + scale / size * squares(x, [0], start, start + size - 1)) ** -pow


def cuda_convnet_within_channel(x, size, scale, pow, min_div=1.0):
    start = -(size // 2)
    return x * (min_div + scale / size**2 * squares(x, [2, 3], start, start + size - 1)) ** -pow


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
EVERY_CALL = [(definition, args) for definition, calls in CALLS.items() for args in calls]
LAYOUT_ARGUMENTS = {
    bigdl: "format",
    caffe2: "order",
    paddle: "data_format",
    paddle_functional: "data_format",
}


def convention(definition):
    return getattr(conventions, definition.__name__)


def own_layout(definition, args):
    """What a call must add to `args`, for arrays in the framework's own layout."""
    if definition in (alexnet_paper, tensorflow, openvino) or {"NHWC", "AnyLayout"} & {
        *map(str, args)
    }:
        return {}
    if definition in LAYOUT_ARGUMENTS:
        return {LAYOUT_ARGUMENTS[definition]: "NCHW"}
    if "within_channel" in definition.__name__ or "WITHIN_CHANNEL" in args:
        return {"axis": (2, 3)}
    return {"axis": {matconvnet: 2, matlab: 2, cuda_convnet: 0}.get(definition, 1)}


def translate(definition, args):
    return convention(definition)(*args, **own_layout(definition, args))


def test_every_convention_is_covered():
    public = {
        name
        for name, value in inspect.getmembers(conventions, inspect.isfunction)
        if value.__module__ == conventions.__name__ and not name.startswith("_")
    }
    assert (
        public
        == set(conventions.__all__) - {"Settings"}
        == {definition.__name__ for definition in CALLS}
    )


def test_every_call_gives_what_its_framework_defines():
    unit = np.random.default_rng(0).standard_normal((6, 7, 5, 8), np.float32)
    settings = [translate(*call) for call in EVERY_CALL]
    # Large enough for the window to dominate the scale, even at a default alpha of 2e-5.
    xs = [unit * (2 / math.sqrt(s["alpha"])) for s in settings]

    @jax.jit
    def run(xs):
        return [lrnjax.local_response_norm(x, **s) for x, s in zip(xs, settings, strict=True)]

    for (definition, args), x, y in zip(EVERY_CALL, xs, run(xs), strict=True):
        expected = definition(x.astype(np.float64), *args)
        np.testing.assert_allclose(y, expected, rtol=1e-5, err_msg=f"{definition.__name__}{args}")


def test_paddle_functional_finds_the_channels_at_every_rank():
    for layout in ("NCL", "NLC", "NCDHW", "NDHWC"):
        axis = conventions.paddle_functional(4, data_format=layout)["axis"]
        assert layout[axis] == "C"


def test_argument_names_and_defaults():
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        positional = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        return [(p.name, p.default) for p in positional if p.name not in ("x", "name")]

    for definition in CALLS:
        expected = [(name, None if d == "NCHW" else d) for name, d in arguments(definition)]
        assert arguments(convention(definition)) == expected


@pytest.mark.parametrize(
    ("definition", "args"),
    [
        pytest.param(definition, args, id=definition.__name__)
        for definition, args in [
            *((d, calls[0]) for d, calls in CALLS.items()),
            (caffe, CALLS[caffe][2]),
        ]
        if own_layout(definition, args)
    ],
)
def test_a_missing_layout_is_refused_with_the_value_for_each(definition, args):
    with pytest.raises(TypeError, match="must say where") as refusal:
        convention(definition)(*args)
    advice = re.findall(r"(\w+)=(\(.*?\)|'\w+'|-?\d)", str(refusal.value))
    advice = [{name: eval(value)} for name, value in advice]
    own = translate(definition, args)["axis"]
    assert own_layout(definition, args) in advice
    axes = {convention(definition)(*args, **given)["axis"] for given in advice}
    assert axes == {own, -1 if isinstance(own, int) else (1, 2)}


def test_axis_overrides_the_layout_and_nothing_else():
    for definition, args in EVERY_CALL:
        settings = translate(definition, args)
        given, expected = ([1, 2], (1, 2)) if isinstance(settings["axis"], tuple) else (3, 3)
        assert convention(definition)(*args, axis=given) == settings | {"axis": expected}


def test_settings_are_plain_values():
    for call in EVERY_CALL:
        settings = translate(*call)
        assert list(settings) == ["size", "alpha", "beta", "k", "axis", "reduction", "before"]
        assert {type(value) for value in settings.values()} <= {int, float, str, tuple}


def test_every_size_may_be_a_whole_float():
    for definition, args in EVERY_CALL:
        floats = jax.tree.map(lambda v: float(v) if isinstance(v, int) else v, args)
        assert repr(translate(definition, floats)) == repr(translate(definition, args))
    for size in (np.float32(5), np.array(5.0), jax.device_put(np.float32(5))):
        assert repr(conventions.torch(size, axis=1)) == repr(conventions.torch(5, axis=1))


@pytest.mark.parametrize(
    ("call", "plain"),
    [
        ("caffe(3, norm_region=1, axis=HW)", "caffe(3, norm_region='WITHIN_CHANNEL', axis=HW)"),
        ("caffe(3, k=2, norm_region=0, engine='CAFFE', name='n', axis=1)", "caffe(3, k=2, axis=1)"),
        ("caffe(3, k=2, norm_region=1, engine=1, axis=HW)", "caffe(3, norm_region=1, axis=HW)"),
        (
            "caffe(3, k=2, norm_region=1, engine=2, axis=HW)",
            "caffe(3, norm_region=1, axis=HW) | {'k': 2}",
        ),
        ("caffe2(3, 1, 1, order=b'NHWC', engine='CUDNN', name='n')", "caffe2(3, 1, 1, axis=-1)"),
        ("tensorflow(depth_radius=4.0, name='n')", "tensorflow() | {'size': 9, 'before': 4}"),
        ("tensorflow(2, 1, 1, 0.5, 'n')", "tensorflow(radius=2)"),
        ("cuda_convnet(5, 1, 1, minDiv=2, axis=0)", "cuda_convnet(5, 1, 1, min_div=2, axis=0)"),
        (
            "cuda_convnet(5, 1, 1, channels=64, inputs='conv1', blocked='false', axis=0)",
            "cuda_convnet(5, 1, 1, axis=0)",
        ),
        (
            "cuda_convnet_within_channel(3, 1, 1, minDiv=2, channels=64, axis=HW)",
            "cuda_convnet_within_channel(3, 1, 1, 2, axis=HW)",
        ),
        ("cudnn(lrnN=4, lrnAlpha=2, lrnBeta=0.6, lrnK=3, axis=1)", "cudnn(4, 2, 0.6, 3, axis=1)"),
        ("bigdl(data_format='NHWC', bigdl_type='float')", "bigdl(format='NHWC')"),
        ("bigdl_within_channel(bigdl_type='float', axis=HW)", "bigdl_within_channel(axis=HW)"),
        (
            "matconvnet(param=[[3.0, 2.0, 0.5, 0.6]], name='n', axis=2)",
            "matconvnet(3, 2, 0.5, 0.6, axis=2)",
        ),
        ("matlab(5, K=1, Name='norm1', axis=2)", "onnx(5, name='n', axis=2)"),
        ("mxnet(5, name='norm1', axis=1)", "mxnet(5, axis=1)"),
        ("openvino([], 0.5, size=3, name='n')", "onnx(1, 0.5, 0.5, axis=1)"),
        ("paddle(name='n', axis=1)", "paddle(data_format='NCHW')"),
        ("paddle_functional(4, name='n', axis=1)", "torch(4, axis=1)"),
    ],
)
def test_the_frameworks_own_spellings(call, plain):
    names = vars(conventions) | {"HW": (1, 2)}
    assert eval(call, names) == eval(plain, names)


def test_numpy_arguments_become_python_values():
    settings = conventions.openvino(np.array([2, 3]), np.float32(2), 1, np.int8(1), np.int64(3))
    assert repr(settings) == repr(conventions.openvino((2, 3), 2.0, 1.0, 1.0, 3))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("bigdl", {"size": 4}, ValueError, "size must be odd.*got 4"),
        ("bigdl_within_channel", {"size": 4, "axis": (1, 2)}, ValueError, "size must be odd"),
        ("caffe", {"local_size": 2}, ValueError, "local_size must be odd"),
        ("caffe", {"local_size": 2, "norm_region": 1, "axis": (1, 2)}, ValueError, "must be odd"),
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
        ("torch", {"size": 5, "axis": "C"}, TypeError, "axis must be an integer"),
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
        getattr(conventions, name)(**{"axis": 1} | arguments)
