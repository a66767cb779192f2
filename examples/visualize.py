"""Draws what each normalization does to a photograph's oriented filter responses.

python examples/visualize.py
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from options import OUT, user_path
from PIL import Image
from sklearn.datasets import load_sample_image

import lrnjax

ORIENTATIONS = 8
ANGLES = np.pi * np.arange(ORIENTATIONS) / ORIENTATIONS  # of the stripes, from horizontal
PREFERRED = ORIENTATIONS // 2  # the vertical filter, whose response the curves show
WAVELENGTH = 5  # pixels
SURROUND = 25  # pixels
K = 0.1**2  # responses saturate above a contrast of about the square root of k
CONTRASTS = np.geomspace(0.005, 1, 24)
CONTEXT_CONTRAST = 0.4
LINES = {"a patch alone": "#222222", "with a mask": "#d55e00", "with a surround": "#0072b2"}
CREDIT = (
    "Photograph: danielbuechele, flickr.com/photos/danielbuechele/6061409035, CC BY 2.0 "
    "(creativecommons.org/licenses/by/2.0). Cropped, made grey and filtered."
)


class Normalization(NamedTuple):
    title: str
    effect: str
    apply: Callable[[jax.Array], jax.Array]  # on (batch, height, width, orientation)


# Orientation is circular, so its windows wrap. With equal weights, `divisive_norm` is LRN.
ACROSS = np.full(5, 3.0 / 5)
POOL = 24 * lrnjax.gaussian_weights((SURROUND, SURROUND, 5), sigma=(7, 7, 2))


def over_space_and_orientation(x: jax.Array) -> jax.Array:
    """Every axis wraps, so a margin of zeros keeps the picture's opposite edges apart."""
    margin = SURROUND // 2
    padded = jnp.pad(x, [(0, 0), (0, margin), (0, margin), (0, 0)])
    y = lrnjax.divisive_norm(padded, POOL, k=K, axis=(1, 2, 3), padding="wrap")
    return y[:, :-margin, :-margin]


NORMALIZATIONS = [
    Normalization("no normalization", "Strong edges drown the rest", lambda x: x),
    Normalization(
        "LRN across channels, wrapped",
        "Nearby orientations compete at each pixel",
        lambda x: lrnjax.divisive_norm(x, ACROSS, k=K, padding="wrap"),
    ),
    Normalization(
        "LRN within channel",
        "An orientation competes with its surround",
        lambda x: lrnjax.local_response_norm(x, SURROUND, alpha=12.0, beta=0.5, k=K, axis=(1, 2)),
    ),
    Normalization(
        "l2_normalize",
        "Contrast is gone, orientation remains",
        lambda x: lrnjax.l2_normalize(x),
    ),
    Normalization(
        "divisive_norm",
        "One pool over space and orientation",
        over_space_and_orientation,
    ),
    Normalization(
        "global_response_norm, gamma = 1",
        "The image's dominant orientations gain",
        lambda x: lrnjax.global_response_norm(x, jnp.ones(ORIENTATIONS), jnp.zeros(ORIENTATIONS)),
    ),
]


def phase(size: int, angle: float) -> tuple[np.ndarray, np.ndarray]:
    """A grating's phase on a square of pixels, and each pixel's distance from the centre."""
    y, x = np.mgrid[:size, :size] - size // 2
    return 2 * np.pi * (y * np.cos(angle) + x * np.sin(angle)) / WAVELENGTH, np.hypot(x, y)


def filter_responses(images: np.ndarray) -> jax.Array:
    """Amplitudes of complex Gabor filters. A grating of contrast c gives c in its own channel."""
    filters = []
    for angle in ANGLES:
        wave, radius = phase(15, angle)
        envelope = np.exp(-0.5 * (radius / (WAVELENGTH / 2)) ** 2)
        carrier = np.exp(1j * wave)
        carrier -= np.average(carrier, weights=envelope)  # blind to uniform brightness
        filters.append(2 * carrier * envelope / envelope.sum())
    bank = np.stack(filters, -1)[:, :, None]
    real, imaginary = (
        jax.lax.conv_general_dilated(
            jnp.asarray(images[..., None], jnp.float32),
            jnp.asarray(part, jnp.float32),
            window_strides=(1, 1),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        for part in (bank.real, bank.imag)
    )
    return jnp.hypot(real, imaginary)


def stimuli(contrast: float) -> np.ndarray:
    """A patch of vertical grating in each of the contexts that `LINES` names."""
    size = SURROUND + 14  # the filters' margin
    (vertical, radius), (oblique, _) = phase(size, np.pi / 2), phase(size, np.pi / 4)
    centre = radius <= 7
    patch = contrast * np.cos(vertical) * centre
    mask = CONTEXT_CONTRAST * np.cos(oblique) * centre
    surround = CONTEXT_CONTRAST * np.cos(vertical) * ~centre
    return np.stack([patch, patch + mask, patch + surround])


def contrast_responses(normalization: Normalization) -> np.ndarray:
    """The preferred filter's response at the patch's centre, by contrast and context."""
    x = filter_responses(np.concatenate([stimuli(contrast) for contrast in CONTRASTS]))
    y = normalization.apply(x)[:, SURROUND // 2, SURROUND // 2, PREFERRED]
    return np.asarray(y).reshape(len(CONTRASTS), len(LINES))


def coloured(responses: np.ndarray) -> np.ndarray:
    """Hue is the mean orientation, and brightness the largest response."""
    energy = responses**2
    direction = energy @ np.exp(2j * ANGLES) / (energy.sum(-1) + 1e-30)
    strength = responses.max(-1)
    hue = np.angle(direction) / (2 * np.pi) % 1
    brightness = np.clip(strength / np.quantile(strength, 0.995), 0, 1)
    return hsv_to_rgb(np.stack([hue, 0.85 * np.abs(direction), brightness], -1))


def draw_image(axes: Axes, image: np.ndarray, title: str, caption: str) -> None:
    axes.imshow(image, cmap="gray")
    axes.set_axis_off()
    axes.set_title(title, fontsize=10.5, fontweight="bold", pad=17)
    axes.text(0.5, 1.025, caption, ha="center", fontsize=10, transform=axes.transAxes)


def draw_curves(axes: Axes, responses: np.ndarray) -> None:
    for curve, colour, width in zip(responses.T, LINES.values(), (3.2, 1.8, 1.8), strict=True):
        axes.semilogx(100 * CONTRASTS, curve, color=colour, linewidth=width)
    axes.set(xlabel="contrast of the patch", ylabel="response", ylim=(0, 1.08 * responses.max()))
    axes.set_xticks([1, 10, 100], ["1%", "10%", "100%"])
    axes.spines[["top", "right"]].set_visible(False)


def draw_stimuli(axes: Axes) -> None:
    axes.set_axis_off()
    for i, (image, (name, colour)) in enumerate(zip(stimuli(0.6), LINES.items(), strict=True)):
        inset = axes.inset_axes((i / 3 + 0.01, 0.1, 0.31, 0.75), xticks=[], yticks=[])
        inset.imshow(image, cmap="gray", vmin=-1, vmax=1, interpolation="lanczos")
        inset.set_xlabel("\n".join(name.rsplit(" ", 1)), color=colour, fontweight="bold")
        inset.spines[:].set(color=colour, linewidth=2.5)
    axes.text(0.5, 0.9, "Curves: the vertical filter's response to", ha="center")


def draw_key(axes: Axes) -> None:
    axes.set(xlim=(-1.4, 1.4), ylim=(-1.4, 1.15), aspect="equal")
    axes.set_axis_off()
    for angle in ANGLES:
        colour = hsv_to_rgb(np.array([angle / np.pi, 0.85, 0.95]))
        for reach in (np.array([0.25, 1]), np.array([-0.25, -1])):
            axes.plot(reach * np.cos(angle), reach * np.sin(angle), color=colour, linewidth=5)
    axes.set_title("Hue is orientation. Brightness is response,\nscaled in each panel", fontsize=10)


def draw() -> Figure:
    photograph = load_sample_image("china.jpg")[70:330, 20:400].mean(-1)
    x = filter_responses(photograph[None] / photograph.mean() - 1)

    figure = Figure(figsize=(14, 9.6), dpi=100)
    grid = figure.add_gridspec(
        2, 4, left=0.015, right=0.985, top=0.945, bottom=0.085, wspace=0.06, hspace=0.3
    )
    panels = []
    for cell in np.ndindex(2, 4):
        rows = grid[cell].subgridspec(2, 12, height_ratios=(1.7, 1), hspace=0.08)
        curves = rows[1, 2:] if cell[1] else rows[1, :]
        panels.append((figure.add_subplot(rows[0, :]), figure.add_subplot(curves)))

    caption = f"The input to {ORIENTATIONS} oriented filters"
    draw_image(panels[0][0], photograph[7:-7, 7:-7], "photograph", caption)
    draw_stimuli(panels[0][1])
    for axes in panels[4]:
        axes.remove()
    draw_key(figure.add_subplot(grid[1, 0]))
    for norm, (top, bottom) in zip(NORMALIZATIONS, panels[1:4] + panels[5:], strict=True):
        draw_image(top, coloured(np.asarray(norm.apply(x))[0]), norm.title, norm.effect)
        draw_curves(bottom, contrast_responses(norm))
    figure.text(0.015, 0.012, CREDIT, fontsize=9, color="#555555")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = OUT / "normalizations.png"
    parser.add_argument("--out", type=user_path, default=default, help="the PNG file to write")
    path = parser.parse_args().out

    canvas = FigureCanvasAgg(draw())
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image = image.quantize(256, Image.Quantize.FASTOCTREE)  # a palette keeps the file small
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, "PNG", optimize=True)
    except OSError as error:
        sys.exit(f"error: cannot write {path}: {error.strerror}")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
