"""Other frameworks' LRN arguments, translated.

Each function takes one framework's argument names and defaults, and returns keyword arguments for
`local_response_norm`, `local_response_norm_grad`, `local_response_norm_pool` (across channels
only) and their layers. docs/porting.md has the table and its sources.

Unless the framework has its channels last, say where they are in your own arrays: with `axis`, or
with the framework's own `data_format`, `order`, `format` or `axes`. `axis` wins over those. In a
channels-last model it is `-1`, or `(1, 2)` for a within-channel window.

A size may be a whole float. Arguments that do not affect the result, such as `name`, are ignored.

>>> torch(4, alpha=0.5, axis=-1)
{'size': 4, 'alpha': 0.5, 'beta': 0.75, 'k': 1.0, 'axis': -1, 'reduction': 'mean', 'before': 2}
"""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar

import jax
import numpy as np

from lrnjax._core import checks

__all__ = [
    "Settings",
    "alexnet_paper",
    "bigdl",
    "bigdl_within_channel",
    "caffe",
    "caffe2",
    "chainer",
    "cuda_convnet",
    "cuda_convnet_within_channel",
    "cudnn",
    "matconvnet",
    "matlab",
    "mxnet",
    "onnx",
    "openvino",
    "paddle",
    "paddle_functional",
    "tensorflow",
    "torch",
]

_Axis = TypeVar("_Axis")


class Settings(TypedDict, Generic[_Axis]):
    """Keyword arguments for `local_response_norm`, in a plain dict."""

    size: int
    alpha: float
    beta: float
    k: float
    axis: _Axis
    reduction: Literal["mean", "sum"]
    before: int


_AcrossChannels: TypeAlias = Settings[int]
_WithinChannel: TypeAlias = Settings[tuple[int, ...]]


def alexnet_paper(*, axis: int = -1) -> _AcrossChannels:
    """Krizhevsky, Sutskever and Hinton (2012). Not the constants of Caffe's AlexNet."""
    return _translate("sum", "refused", axis, n=5, alpha=1e-4, beta=0.75, k=2.0)


def bigdl(
    size: float = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    format: str | None = None,
    *,
    data_format: str | None = None,
    bigdl_type: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """BigDL's `SpatialCrossMapLRN`. Scala's `format` is Python's `data_format`."""
    (layout,) = _either(None, format=format, data_format=data_format).items()
    axis = _axis_in_layout(*layout, ("NCHW", "NHWC"), axis)
    return _translate("mean", "refused", axis, size=size, alpha=alpha, beta=beta, k=k)


def bigdl_within_channel(
    size: float = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    *,
    bigdl_type: str | None = None,
    axis: Sequence[int] | None = None,
) -> _WithinChannel:
    """BigDL's `SpatialWithinChannelLRN`."""
    return _translate("mean", "refused", axis, dims=2, size=size, alpha=alpha, beta=beta, k=1.0)


def caffe(
    local_size: float = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    norm_region: str | int = "ACROSS_CHANNELS",
    *,
    engine: str | int = "DEFAULT",
    name: str | None = None,
    axis: int | Sequence[int] | None = None,
) -> Settings[Any]:
    """Caffe's `LRN` layer. `norm_region` and `engine` are the enums' names or numbers.

    As in Caffe, `"WITHIN_CHANNEL"` ignores `k` and uses 1, unless the engine is `"CUDNN"`.
    """
    region = _enum_name("norm_region", norm_region, ("ACROSS_CHANNELS", "WITHIN_CHANNEL"))
    engine = _enum_name("engine", engine, ("DEFAULT", "CAFFE", "CUDNN"))
    within = region == "WITHIN_CHANNEL"
    if within and engine != "CUDNN":
        k = 1.0
    dims = 2 if within else 1
    return _translate(
        "mean", "refused", axis, dims, local_size=local_size, alpha=alpha, beta=beta, k=k
    )


def caffe2(
    size: float,
    alpha: float,
    beta: float,
    bias: float = 1.0,
    order: str | bytes | None = None,
    *,
    engine: str | None = None,
    name: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """Caffe2's `LRN` and `LRNGradient`. `Y_scale` is the scale of `return_scale=True`."""
    axis = _axis_in_layout("order", order, ("NCHW", "NHWC"), axis)
    return _translate("mean", "after", axis, size=size, alpha=alpha, beta=beta, bias=bias)


def chainer(
    n: float = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    *,
    axis: int | None = None,
) -> _AcrossChannels:
    """Chainer's `local_response_normalization`. Its CPU and GPU disagree on an even `n`."""
    return _translate("sum", "refused", axis, n=n, alpha=alpha, beta=beta, k=k)


def cuda_convnet(
    size: float,
    scale: float,
    pow: float,
    min_div: float = 1.0,
    *,
    minDiv: float | None = None,
    blocked: bool = False,
    channels: float | None = None,
    inputs: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """cuda-convnet's `cmrnorm` layer."""
    if blocked not in (False, "false"):  # as a layer file spells it
        raise ValueError(
            f"blocked must be False, got {blocked!r}: blocks are not a sliding window. "
            "docs/recipes.md shows how to get them by a reshape"
        )
    k = _either(1.0, min_div=min_div, minDiv=minDiv)
    return _translate(
        "mean", "before", axis, own_layout="CHWN", size=size, scale=scale, pow=pow, **k
    )


def cuda_convnet_within_channel(
    size: float,
    scale: float,
    pow: float,
    min_div: float = 1.0,
    *,
    minDiv: float | None = None,
    channels: float | None = None,
    inputs: str | None = None,
    axis: Sequence[int] | None = None,
) -> _WithinChannel:
    """cuda-convnet's `rnorm` layer."""
    k = _either(1.0, min_div=min_div, minDiv=minDiv)
    return _translate("mean", "before", axis, 2, size=size, scale=scale, pow=pow, **k)


def cudnn(
    n: float = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    *,
    lrnN: float | None = None,
    lrnAlpha: float | None = None,
    lrnBeta: float | None = None,
    lrnK: float | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """cuDNN's `cudnnSetLRNDescriptor`."""
    constants = {
        **_either(5, n=n, lrnN=lrnN),
        **_either(1e-4, alpha=alpha, lrnAlpha=lrnAlpha),
        **_either(0.75, beta=beta, lrnBeta=lrnBeta),
        **_either(2.0, k=k, lrnK=lrnK),
    }
    return _translate("mean", "after", axis, 1, **constants)


def matconvnet(
    n: float = 5,
    kappa: float = 1.0,
    alpha: float = 2e-5,
    beta: float = 0.75,
    *,
    param: Sequence[float] | np.ndarray | None = None,
    name: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """MatConvNet's `vl_nnnormalize(x, param)`, on H x W x C x N arrays.

    Give `param`, which is `[n kappa alpha beta]`, or its entries.
    """
    if param is not None:
        if (n, kappa, alpha, beta) != (5, 1.0, 2e-5, 0.75):
            raise TypeError("give param, or n, kappa, alpha and beta, but not both")
        if np.size(param) != 4:
            raise ValueError(f"param must be [n kappa alpha beta], got {param!r}")
        n, kappa, alpha, beta = np.ravel(param)  # a .mat file holds it as a 1 x 4 matrix
    return _translate(
        "sum", "after", axis, own_layout="HWCN", n=n, alpha=alpha, beta=beta, kappa=kappa
    )


def matlab(
    windowChannelSize: float,
    Alpha: float = 1e-4,
    Beta: float = 0.75,
    K: float = 2.0,
    *,
    Name: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """MATLAB's `crossChannelNormalizationLayer`, on H x W x C x N arrays."""
    return _translate(
        "mean",
        "after",
        axis,
        own_layout="HWCN",
        windowChannelSize=windowChannelSize,
        Alpha=Alpha,
        Beta=Beta,
        K=K,
    )


def mxnet(
    nsize: float,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2.0,
    *,
    name: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """MXNet's `LRN`."""
    return _translate("mean", "refused", axis, nsize=nsize, alpha=alpha, beta=beta, knorm=knorm)


def onnx(
    size: float,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    *,
    name: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """ONNX's `LRN` operator."""
    return _translate("mean", "after", axis, size=size, alpha=alpha, beta=beta, bias=bias)


def openvino(
    axes: int | Sequence[int] | np.ndarray,
    alpha: float = 1.0,
    beta: float = 0.5,
    bias: float = 1.0,
    size: float = 5,
    *,
    name: str | None = None,
    axis: int | Sequence[int] | None = None,
) -> Settings[Any]:
    """OpenVINO's `LRN-1`, and oneDNN's LRN. `axis` must name as many axes as `axes`.

    With no `axes` the window is the element alone, and `axis` is one axis that `x` has.
    """
    axes = _distinct_axes("axes", axes)
    size = _whole_number("size", size, minimum=1)
    if not axes:
        axes, size = (1,), 1
    axis = axes if axis is None else axis
    settings = _translate(
        "mean", "after", axis, len(axes), size=size, alpha=alpha, beta=beta, bias=bias
    )
    # An even window loses its last element to stay centred, but still divides by the full size.
    settings["size"] = 2 * settings["before"] + 1
    settings["alpha"] *= (settings["size"] / size) ** len(axes)
    return settings


def paddle(
    n: float = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str | None = None,
    *,
    name: str | None = None,
    axis: int | None = None,
) -> _AcrossChannels:
    """Paddle's legacy `lrn` op and phi kernels. `MidOut` is the scale of `return_scale=True`."""
    axis = _axis_in_layout("data_format", data_format, ("NCHW", "NHWC", "AnyLayout"), axis)
    checks.number("beta", beta, minimum=0)
    return _translate("sum", "refused", axis, n=n, alpha=alpha, beta=beta, k=k)


def paddle_functional(
    size: float,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str | None = None,
    name: str | None = None,
    *,
    axis: int | None = None,
) -> _AcrossChannels:
    """`paddle.nn.functional.local_response_norm` and `paddle.nn.LocalResponseNorm`."""
    layouts = ("NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC")
    axis = _axis_in_layout("data_format", data_format, layouts, axis)
    return _translate("mean", "before", axis, size=size, alpha=alpha, beta=beta, k=k)


def tensorflow(
    depth_radius: float = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    name: str | None = None,
    *,
    radius: float | None = None,
    axis: int = -1,
) -> _AcrossChannels:
    """`tf.nn.local_response_normalization`, and TFLite's operator, whose option is `radius`."""
    (reach,) = _either(5, depth_radius=depth_radius, radius=radius).items()
    size = 2 * _whole_number(*reach, minimum=0) + 1
    return _translate("sum", "refused", axis, size=size, alpha=alpha, beta=beta, bias=bias)


def torch(
    size: float, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, axis: int | None = None
) -> _AcrossChannels:
    """`torch.nn.functional.local_response_norm` and `torch.nn.LocalResponseNorm`."""
    return _translate("mean", "before", axis, size=size, alpha=alpha, beta=beta, k=k)


# Reading one framework's arguments. Errors use that framework's names.


def _translate(
    reduction: Literal["mean", "sum"],
    even: Literal["before", "after", "refused"],
    axis: int | Sequence[int] | None,
    dims: int = 1,
    *,
    own_layout: str = "NCHW",
    **constants: float,
) -> Settings[Any]:
    """Checks and translates one framework's arguments.

    Args:
        reduction: "mean" if the framework divides alpha by the number of window elements.
        even: The side on which an even window has its extra element.
        axis: The window's axes, of which there must be `dims`.
        own_layout: The framework's, for the message that asks for `axis`.
        **constants: size, alpha, beta and k, in that order, under the framework's names.
    """
    size, alpha, beta, k = constants.items()
    n = _whole_number(*size, minimum=1)
    if even == "refused" and n % 2 == 0:
        raise ValueError(f"{size[0]} must be odd in this framework, got {n}")
    if axis is None:  # the framework's own would be wrong in a Flax model, with no error
        in_flax, own = (-1, own_layout.index("C")) if dims == 1 else ((1, 2), (2, 3))
        raise TypeError(
            f"axis must say where the {'channels' if dims == 1 else 'height and width'} are in "
            f"your arrays: axis={in_flax} for NHWC, as in Flax, or axis={own} for {own_layout}, "
            "got None"
        )
    axes = _distinct_axes("axis", axis)
    if len(axes) != dims:
        expected = "one axis" if dims == 1 else f"{dims} axes"
        raise ValueError(f"axis must name {expected} for this window, got {axis!r}")
    return {
        "size": n,
        "alpha": checks.number(*alpha, minimum=0),
        "beta": checks.number(*beta),
        "k": checks.number(*k, minimum=0),
        "axis": axes[0] if dims == 1 else axes,
        "reduction": reduction,
        "before": n // 2 if even == "before" else (n - 1) // 2,
    }


def _whole_number(name: str, value: Any, *, minimum: int | None = None) -> int:
    """An integer, or a float such as 5.0, which is how MATLAB and many config files hold one."""
    checks.check_not_masked(name, value)
    if getattr(value, "shape", None) == () and not checks.is_traced(value):
        value = jax.device_get(value).item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return checks.integer(name, value, minimum=minimum)


def _distinct_axes(name: str, value: Any) -> tuple[int, ...]:
    axes = tuple(_whole_number(name, a) for a in (value if np.iterable(value) else [value]))
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name} must name different axes, got {value!r}")
    return axes


def _either(default: object, **spellings: Any) -> dict[str, Any]:
    """`{name: value}` for the one of an argument's two spellings that was given.

    The first spelling has the `default`, and the second is None unless given.
    """
    (first, value), (second, other) = spellings.items()
    if other is None:
        return {first: value}
    if value != default and value != other:
        raise TypeError(f"{first} and {second} are the same argument, got {value!r} and {other!r}")
    return {second: other}


def _enum_name(name: str, value: Any, names: Sequence[str]) -> str:
    """A protobuf enum, given by its name or by its number."""
    if isinstance(value, str | bytes):
        return checks.one_of(name, _text(value), names)
    number = _whole_number(name, value)
    if not 0 <= number < len(names):
        expected = ", ".join(f"{text!r} ({i})" for i, text in enumerate(names))
        raise ValueError(f"{name} must be one of {expected}, got {value}")
    return names[number]


def _axis_in_layout(name: str, layout: Any, layouts: Sequence[str], axis: int | None) -> int:
    """`axis` if given, else where the framework's own argument, such as "NCHW", has channels."""
    if layout is not None:
        layout = checks.one_of(name, _text(layout), layouts)
    if axis is not None:
        return axis
    if layout is None:
        raise TypeError(
            f"{name} or axis must say where the channels are in your arrays: {name}='NHWC' or "
            f"axis=-1, as in Flax, or else {name}='NCHW' or axis=1, got neither"
        )
    return -1 if layout.endswith("C") else 1


def _text(value: Any) -> Any:
    """Protobuf hands out strings as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
