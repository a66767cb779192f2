"""What train.py and train_sharded.py share: options, the loop and the report."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import data
import jax
import model
import numpy as np
from flax.training.train_state import TrainState
from jax.sharding import Sharding
from matplotlib.figure import Figure
from options import OUT, at_least, user_path
from tqdm import trange

import lrnjax

NORM_HELP = """lrn, the default, fuses the bias, ReLU, LRN and max-pool. learnable is LRN that
learns alpha, beta and k. divisive is DivisiveNorm with learned weights. grn is GlobalResponseNorm.
"""


def make_parser(description: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--norm", choices=model.NORMS, default="lrn", help=NORM_HELP)
    add("--data", type=user_path, metavar="DIR", help="MNIST-format files; default: the digits")
    add("--steps", type=at_least(1), default=2000, help="default: %(default)s")
    add("--batch-size", type=at_least(1), default=64, help="default: %(default)s")
    add("--seed", type=at_least(0), default=0, help="of the weights and the images' order")
    add("--evaluations", type=at_least(1), default=10, help="how often to measure accuracy")
    add("--out", type=user_path, metavar="DIR", default=OUT / name, help=f"default: out/{name}")
    return parser


def prepare(args: argparse.Namespace) -> tuple[data.Dataset, TrainState]:
    """Loads the data and initializes the net, or exits with one line."""
    try:
        dataset = data.load_mnist_format(args.data) if args.data else data.load_digits()
    except data.DataError as error:
        sys.exit(f"error: {error}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)  # fail now, not after training
    except OSError as error:
        sys.exit(f"error: cannot create {args.out}: {error.strerror}")
    return dataset, model.initial_state(args.norm, dataset, args.steps, args.seed)


def describe(
    args: argparse.Namespace, dataset: data.Dataset, state: TrainState, sharding: Sharding | None
) -> None:
    train, held_out = dataset.train.images, dataset.held_out.images
    height, width = train.shape[1:3]
    print(f"Data: {dataset.name}, {height}x{width}, {len(train)} + {len(held_out)} held out")
    if args.norm not in ("lrn", "learnable"):
        print(f"Normalization: {args.norm}")
        return

    def activations(images: jax.Array) -> Any:
        return state.apply_fn({"params": state.params}, images, mutable="intermediates")[1]

    (x,) = jax.eval_shape(activations, train[:1])["intermediates"]["before_norm1"]
    x = jax.ShapeDtypeStruct((args.batch_size, *x.shape[1:]), x.dtype, sharding=sharding)
    if args.norm == "lrn":
        call = {"function": "local_response_norm_pool", **model.POOL}
    else:
        call = learned_constants(args.norm, state, "norm1")
    choice = lrnjax.choose_implementation(x, model.SIZE, **call)
    print(f"Normalization: {args.norm}, implementation {choice.name} ({choice.reason})")


def fit(
    args: argparse.Namespace,
    dataset: data.Dataset,
    state: Any,
    step: Callable[[Any, data.Split], tuple[Any, jax.Array]],
    local: Callable[[Any], Any] = lambda tree: tree,
    sharding: Sharding | None = None,
) -> None:
    """Trains and reports.

    `local` takes one device's copy of what every device holds. `sharding` is that of a batch.
    """
    reporting = jax.process_index() == 0
    if reporting:
        describe(args, dataset, local(state), sharding)
    batches = data.batches(dataset.train, args.batch_size, args.seed)
    evaluate_at = np.linspace(args.steps, 0, args.evaluations, endpoint=False).astype(int)
    losses: list[float] = []
    accuracies: dict[int, float] = {}
    for count in (bar := trange(1, args.steps + 1, disable=not reporting, mininterval=0.5)):
        state, loss = step(state, next(batches))
        losses.append(float(local(loss)))
        if reporting and count in evaluate_at:
            accuracies[count] = model.accuracy(local(state), dataset.held_out)
            bar.set_postfix(loss=f"{losses[-1]:.4f}", accuracy=f"{accuracies[count]:.1%}")
    if reporting:
        print(f"Held-out accuracy: {accuracies[args.steps]:.2%}")
        print_learned(args.norm, local(state))
        save_curves(args.out, f"{dataset.name}, --norm {args.norm}", losses, accuracies)


def learned_constants(norm: str, state: TrainState, name: str) -> dict[str, Any]:
    layer: Any = model.NORMS[norm]
    if not getattr(layer, "learnable", ()):
        return {}
    constants = layer.apply({"params": state.params[name]}, method="constants")
    return {key: constants[key] for key in layer.learnable}


def print_learned(norm: str, state: TrainState) -> None:
    for name in ("norm1", "norm2"):
        if learned := learned_constants(norm, state, name):
            values = (f"{key} {np.asarray(v, float).round(3)}" for key, v in learned.items())
            print(f"Learned in {name}: {', '.join(values)}")


def save_curves(out: Path, title: str, losses: list[float], accuracies: dict[int, float]) -> None:
    rows = (f"{i},{loss},{accuracies.get(i, '')}\n" for i, loss in enumerate(losses, 1))
    (out / "curves.csv").write_text("step,loss,accuracy\n" + "".join(rows))

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2, sharex=True)
    left.semilogy(range(1, len(losses) + 1), losses, linewidth=0.8)
    left.set(xlabel="step", ylabel="training loss")
    right.plot(list(accuracies), [100 * value for value in accuracies.values()], marker="o")
    right.set(xlabel="step", ylabel="held-out accuracy (%)")
    figure.savefig(out / "curves.png", dpi=120)
    print(f"Wrote {out / 'curves.png'} and curves.csv")
