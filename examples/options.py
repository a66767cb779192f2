"""What the examples' command lines share."""

import argparse
from collections.abc import Callable
from pathlib import Path

OUT = Path(__file__).resolve().parent.parent / "out"


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def user_path(text: str) -> Path:
    """A shell leaves the `~` in `--out=~/pictures` as it is."""
    return Path(text).expanduser()
