"""The layers of real nets: LRN alone, LRN with its max-pool, and ConvNeXt V2's GRN."""

from __future__ import annotations

from typing import Any, NamedTuple


class Layer(NamedTuple):
    """An input's shape, and the constants of its LRN. Every real net has beta 0.75."""

    net: str
    channels: int
    height: int
    width: int
    size: int = 5
    alpha: float = 1e-4
    k: float = 1.0
    within: bool = False  # a size x size window over space, rather than one across channels

    @property
    def name(self) -> str:
        return f"{self.net} {self.channels}x{self.height}x{self.width}"

    def shape(self, batch: int, channels_last: bool) -> tuple[int, int, int, int]:
        if channels_last:
            return batch, self.height, self.width, self.channels
        return batch, self.channels, self.height, self.width

    def kwargs(self, channels_last: bool) -> dict[str, Any]:
        """The arguments of `lrnjax.local_response_norm`."""
        spatial, channel = ((1, 2), 3) if channels_last else ((2, 3), 1)
        axis = spatial if self.within else channel
        return {"size": self.size, "alpha": self.alpha, "beta": 0.75, "k": self.k, "axis": axis}


class PoolLayer(NamedTuple):
    """Bias, ReLU, LRN and max-pool. `layer` has the shape of the convolution's output."""

    layer: Layer
    pool_first: bool = False
    ceil_mode: bool = False
    window: int = 3
    stride: int = 2

    @property
    def name(self) -> str:
        return self.layer.name

    def shape(self, batch: int, channels_last: bool) -> tuple[int, int, int, int]:
        return self.layer.shape(batch, channels_last)

    def kwargs(self, channels_last: bool) -> dict[str, Any]:
        """The arguments of `lrnjax.local_response_norm_pool`, apart from `bias`."""
        return self.layer.kwargs(channels_last) | {
            "relu": True,
            "window_shape": (self.window,) * 2,
            "strides": (self.stride,) * 2,
            "ceil_mode": self.ceil_mode,
            "pool_first": self.pool_first,
        }


LAYERS = (
    Layer("AlexNet", 96, 55, 55, 5, 1e-4, 1.0),
    Layer("AlexNet", 256, 27, 27, 5, 1e-4, 1.0),
    Layer("CaffeNet", 96, 27, 27, 5, 1e-4, 1.0),
    Layer("CaffeNet", 256, 13, 13, 5, 1e-4, 1.0),
    Layer("GoogLeNet", 64, 56, 56, 5, 1e-4, 1.0),
    Layer("GoogLeNet", 192, 56, 56, 5, 1e-4, 1.0),
    Layer("ZFNet", 96, 109, 109, 5, 5e-4, 2.0),
    Layer("ZFNet", 256, 25, 25, 5, 5e-4, 2.0),
    Layer("MDNet", 96, 51, 51, 2, 1e-4, 1.0),
    Layer("MDNet", 256, 11, 11, 2, 1e-4, 1.0),
    Layer("Faster R-CNN", 96, 112, 112, 3, 5e-5, 1.0, within=True),
    Layer("Faster R-CNN", 256, 29, 29, 3, 5e-5, 1.0, within=True),
)

POOL_LAYERS = (
    PoolLayer(Layer("AlexNet", 96, 55, 55)),
    PoolLayer(Layer("AlexNet", 256, 27, 27)),
    PoolLayer(Layer("CaffeNet", 96, 55, 55), pool_first=True),
    PoolLayer(Layer("CaffeNet", 256, 27, 27), pool_first=True),
    PoolLayer(Layer("GoogLeNet", 64, 112, 112), pool_first=True, ceil_mode=True),
    PoolLayer(Layer("GoogLeNet", 192, 56, 56), ceil_mode=True),
    PoolLayer(Layer("ZFNet", 96, 109, 109, 5, 5e-4, 2.0)),
    PoolLayer(Layer("ZFNet", 256, 25, 25, 5, 5e-4, 2.0)),
    PoolLayer(Layer("MDNet", 96, 51, 51, 2)),
    PoolLayer(Layer("MDNet", 256, 11, 11, 2)),
)

# GRN follows each stage's fourfold expansion. These are ConvNeXt V2-T's, on 224x224 images.
GRN_LAYERS = (
    Layer("ConvNeXt V2", 384, 56, 56),
    Layer("ConvNeXt V2", 768, 28, 28),
    Layer("ConvNeXt V2", 1536, 14, 14),
    Layer("ConvNeXt V2", 3072, 7, 7),
)
