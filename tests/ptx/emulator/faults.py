"""How a run ends when the kernel is wrong, or the emulator cannot tell."""

import numpy as np


class Fault(Exception):
    """The kernel would trap, hang or race on a GPU."""


class NotModelled(Exception):
    """The kernel may be right, but the emulator must learn something before it can tell."""


def require(condition, message, error=Fault):
    """Raises unless every element of `condition` is true."""
    if condition is not True and not np.all(condition):
        raise error(message)
