"""Trains a small AlexNet-style net (model.py) with local response normalization.

python examples/train.py
python examples/train.py --data /usr/share/datasets/fashion-mnist --norm learnable
"""

import jax
import model
import training


def main() -> None:
    args = training.make_parser(__doc__, "train").parse_args()
    dataset, state = training.prepare(args)
    training.fit(args, dataset, state, jax.jit(model.train_step))


if __name__ == "__main__":
    main()
