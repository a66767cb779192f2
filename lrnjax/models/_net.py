"""What the three nets share: preprocessing, running a table of blocks, and loading weights."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lrnjax._core import checks
from lrnjax._core.checks import ArrayLike
from lrnjax.models._blocks import Block, Conv, ConvNormPool, Dense, add_bias
from lrnjax.models._onnx import OnnxFile

# Of ImageNet. AlexNet and CaffeNet were trained with a mean image, for which these stand in.
BGR_MEANS = (104, 117, 123)


class Net(nnx.Module):
    conv1: ConvNormPool
    _classifier_name: ClassVar[str]
    # The least and the greatest side of an image that can pass each of these layers.
    _image_sides: ClassVar[dict[str, tuple[int, int | None]]]

    def __init__(self, num_classes: int = 1000, *, rngs: nnx.Rngs):
        num_classes = checks.integer("num_classes", num_classes, minimum=1)
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {rngs!r}")
        blocks = self._table(num_classes, rngs)
        self._order = tuple(blocks)  # Flax sorts a module's attributes
        for attribute, block in blocks.items():
            setattr(self, attribute, block)

    @staticmethod
    def _table(num_classes: int, rngs: nnx.Rngs) -> dict[str, Block]:
        """The net's blocks in order, each under the name of the attribute that will hold it."""
        raise NotImplementedError

    @property
    def _blocks(self) -> list[Block]:
        return [getattr(self, attribute) for attribute in self._order]

    @property
    def layer_names(self) -> tuple[str, ...]:
        """Caffe's names, in order. That of a layer with a ReLU means its output after the ReLU."""
        return tuple(name for block in self._blocks for name in block.names)

    def __call__(self, images: ArrayLike) -> jax.Array:
        """The logits, `(N, num_classes)`, of `(N, H, W, 3)` images in RGB from 0 to 255."""
        return self.activations(images, [self._classifier_name])[self._classifier_name]

    def activations(self, images: ArrayLike, names: str | Iterable[str]) -> dict[str, jax.Array]:
        """The outputs of the layers in `names`, with their channels last.

        No later layer runs, so the images may be of any size that reaches these layers.
        """
        names = self._check_names(names)
        x = _check_images(images)
        if not names:
            return {}
        last = max(names, key=self.layer_names.index)
        self._check_size(x.shape, last)

        dtype = self.conv1.kernel.dtype
        x = x[..., ::-1].astype(np.result_type(np.float32, dtype))
        x = add_bias(x, -jnp.asarray(BGR_MEANS, x.dtype)).astype(dtype)
        found = {}
        for name, output in self._outputs(x, names):
            if name in names:
                found[name] = output
            if name == last:
                break
        return {name: found[name] for name in names}

    def _outputs(self, x: jax.Array, wanted: list[str]) -> Iterable[tuple[str, jax.Array]]:
        for block in self._blocks:
            for name, output in block(x, wanted):
                yield name, output
            x = output

    def _check_names(self, names: str | Iterable[str]) -> list[str]:
        names = (
            list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        )
        known = self.layer_names
        for name in names:
            if name not in known:
                nearest = difflib.get_close_matches(str(name), known, cutoff=0)
                raise ValueError(
                    f"names must be among {type(self).__name__}'s layer_names, got {name!r}. "
                    f"The nearest are {', '.join(map(repr, nearest))}"
                )
        return names

    def _check_size(self, shape: tuple[int, ...], last: str) -> None:
        passed = self.layer_names[: self.layer_names.index(last) + 1]
        limits = [self._image_sides[name] for name in passed if name in self._image_sides]
        least, greatest = limits[-1]
        if any(side < least or (greatest and side > greatest) for side in shape[1:3]):
            expected = f"from {least} to {greatest}" if greatest else f"at least {least}"
            raise ValueError(
                f"images must be {expected} pixels high and wide to reach "
                f"{type(self).__name__}'s {last!r}, got {shape[1]}×{shape[2]} in shape {shape}"
            )

    @classmethod
    def from_onnx(cls, path: str | os.PathLike[str]) -> Self:
        """The net with the weights in an ONNX file, in float32 and in evaluation mode.

        The weights are found by Caffe's layer names, as in `conv1_w` or the ONNX model zoo's
        `conv1_w_0`. The file gives `num_classes`. This needs the `onnx` package.
        """
        file = OnnxFile(path, cls.__name__)
        num_classes = file.weights(cls._classifier_name, "b").size
        model = nnx.eval_shape(lambda: cls(num_classes, rngs=nnx.Rngs(0)))
        file.check_order(model.conv1.pool_first)
        rngs = nnx.Rngs(dropout=0)
        for _, block in nnx.iter_modules(model):
            if isinstance(block, Conv | Dense):
                kernel, bias = file.layer(block.names[0], block.kernel.shape)
                block.kernel = nnx.Param(jax.device_put(kernel))
                block.bias = nnx.Param(jax.device_put(bias))
            if isinstance(block, Dense):  # `eval_shape` left its random state abstract too
                block.dropout = nnx.Dropout(block.dropout.rate, rngs=rngs)
        model.eval()
        return model


def _check_images(images: ArrayLike) -> jax.Array:
    x = checks.array("images", images)
    if x.ndim == 4 and x.shape[-1] == 3:
        return x
    hint = ""
    if x.ndim == 3 and x.shape[-1] == 3:
        hint = ". For one image, pass images[None]"
    elif x.ndim in (3, 4) and x.shape[-3] == 3:
        hint = ". These have their channels first: pass jnp.moveaxis(images, -3, -1)"
    raise ValueError(f"images must be RGB, of shape (N, H, W, 3), got {x.shape}{hint}")
