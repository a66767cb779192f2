"""Draws DeepDream and a saliency map for a photograph, at a layer of a trained GoogLeNet.

python examples/dream.py googlenet.onnx
python examples/dream.py googlenet.onnx --image photo.jpg --layer inception_3b/output

The dream changes the photograph so that the layer responds more. The saliency map shows the pixels
on which the layer's strongest channel depends. At loss3/classifier, that channel is the top class.
"""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from options import OUT, at_least, user_path
from PIL import Image, ImageFilter, ImageOps
from tqdm import tqdm

from lrnjax.models import GoogLeNet

OCTAVE = 1.4  # the ratio of one size to the next
STEP = 3.0  # the mean change of a pixel in one step, out of 255
JITTER = 32  # pixels
SMALLEST_SIDE = 32  # every layer takes this


def read_photograph(path: Path, size: int) -> Image.Image:
    """Upright and in RGB, resized so that its longer side is `size`."""
    with Image.open(path) as file:
        file.draft(None, (size, size))  # a large JPEG is decoded at a fraction of its size
        image = ImageOps.exif_transpose(file)  # cameras store a portrait on its side
    if image.mode == "F":
        raise ValueError("its pixels are floats, and not 8-bit or 16-bit integers")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = resized(image.convert("RGBA"), size / max(image.size))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def resized(image: Image.Image, factor: float) -> Image.Image:
    width, height = (max(round(side * factor), SMALLEST_SIDE) for side in image.size)
    return image.resize((width, height))


def response(model: GoogLeNet, pixels: jax.Array, layer: str) -> jax.Array:
    return model.activations(pixels[None], [layer])[layer]


@functools.partial(nnx.jit, static_argnames="layer")
def ascend(model: GoogLeNet, pixels: jax.Array, shift: jax.Array, layer: str) -> jax.Array:
    """One step up the gradient of the layer's energy."""

    def energy(pixels: jax.Array) -> jax.Array:
        # A random shift keeps the pools' grid from showing in the picture.
        return jnp.sum(response(model, jnp.roll(pixels, shift, (0, 1)), layer) ** 2)

    gradient = jax.grad(energy)(pixels)
    return jnp.clip(pixels + STEP * gradient / (jnp.abs(gradient).mean() + 1e-20), 0, 255)


def dream(
    model: GoogLeNet, photograph: Image.Image, layer: str, octaves: int, steps: int
) -> Image.Image:
    """Works from a small copy up to the full size, and carries the added detail along."""
    rng = np.random.default_rng(0)
    detail = jnp.zeros((1, 1, 3), jnp.float32)
    with tqdm(total=octaves * steps, desc=layer) as bar:
        for octave in reversed(range(octaves)):
            original = np.asarray(resized(photograph, OCTAVE**-octave), np.float32)
            pixels = original + jax.image.resize(detail, original.shape, "linear")
            for _ in range(steps):
                shift = rng.integers(-JITTER, JITTER + 1, 2)
                pixels = ascend(model, pixels, shift, layer=layer).block_until_ready()
                bar.update()
            detail = pixels - original
    return Image.fromarray(np.asarray(pixels).round().astype(np.uint8))


@functools.partial(nnx.jit, static_argnames="layer")
def saliency(model: GoogLeNet, pixels: jax.Array, layer: str) -> tuple[jax.Array, jax.Array]:
    """The size at each pixel of the gradient of the strongest channel's energy, and its index."""

    def strongest(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = response(model, pixels, layer)
        y = y.reshape(-1, y.shape[-1])
        channel = y.max(0).argmax()
        return jnp.sum(y[:, channel] ** 2), channel

    gradient, channel = jax.grad(strongest, has_aux=True)(pixels)
    return jnp.abs(gradient).max(-1), channel


def highlight(photograph: Image.Image, strength: np.ndarray) -> Image.Image:
    """Paints `strength` in orange over a dark copy of the photograph."""
    levels = np.clip(strength / (np.quantile(strength, 0.99) + 1e-20), 0, 1)
    mask = Image.fromarray((255 * levels).astype(np.uint8)).filter(ImageFilter.GaussianBlur(1.5))
    heat = ImageOps.colorize(mask, black="black", mid="orangered", white="lightyellow")
    return Image.blend(photograph.convert("L").convert("RGB"), heat, 0.8)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("weights", type=user_path, help="BVLC's GoogLeNet, as an ONNX file")
    add("--image", type=user_path, metavar="FILE", help="default: scikit-learn's china.jpg")
    add("--layer", default="inception_4c/output", help="default: %(default)s")
    add("--size", type=at_least(SMALLEST_SIDE), default=512, help="the longer side; default: 512")
    add("--octaves", type=at_least(1), default=3, help="how many sizes to dream at; default: 3")
    add("--steps", type=at_least(1), default=15, help="at each size; default: %(default)s")
    add("--out", type=user_path, metavar="DIR", default=OUT / "dream", help="default: out/dream")
    return parser.parse_args()


def sample_photograph() -> Path:
    from sklearn.datasets import load_sample_images  # slow to import, and not needed with --image

    return Path(load_sample_images().filenames[0])


def main() -> None:
    args = parse_arguments()
    path = args.image or sample_photograph()
    try:
        photograph = read_photograph(path, args.size)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"error: cannot read --image {path}: {error}")
    try:
        model = GoogLeNet.from_onnx(args.weights)
        args.out.mkdir(parents=True, exist_ok=True)  # fail now, not after dreaming
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {error}")
    if args.layer not in model.layer_names:
        sys.exit(f"error: --layer must be one of {', '.join(model.layer_names)}; got {args.layer}")

    picture = dream(model, photograph, args.layer, args.octaves, args.steps)
    picture.save(args.out / "dream.png")
    strength, channel = saliency(model, np.asarray(photograph, np.float32), layer=args.layer)
    highlight(photograph, np.asarray(strength)).save(args.out / "saliency.png")
    print(f"Wrote {args.out / 'dream.png'}, and saliency.png for channel {channel}")


if __name__ == "__main__":
    main()
