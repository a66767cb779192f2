"""The LRN layers of real nets. All have beta 0.75."""

from __future__ import annotations

from typing import Any, NamedTuple


class Layer(NamedTuple):
    net: str
    channels: int
    height: int
    width: int
    size: int
    alpha: float
    k: float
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
