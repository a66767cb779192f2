"""Finds the kernels' shared library and registers it with XLA, or says why that failed."""

from __future__ import annotations

import ctypes
import importlib.metadata
import sys
from collections.abc import Iterable
from pathlib import Path

import jax

from lrnjax._core import jax_compat
from lrnjax._core.op import Missing

TARGET = "lrnjax_native"
_FILE = "liblrnjax_native.*"
_REINSTALL = "reinstall lrnjax with pip's options `-v --force-reinstall --no-deps --no-cache-dir`"


def load(package_path: Iterable[str]) -> ctypes.CDLL | Missing:
    """Starts no back end. An editable install keeps the library in a second folder of the path."""
    if sys.platform == "win32":
        return Missing("it does not support Windows. It runs on Linux, WSL included, and on macOS")
    folders = [Path(folder) for folder in package_path]
    path = next((path for folder in folders for path in folder.glob(_FILE)), None)
    if path is None:
        return Missing(_why_absent(folders))
    try:
        library = ctypes.CDLL(str(path))
        handler = jax.ffi.pycapsule(library.LrnjaxCall)
    except (OSError, AttributeError) as error:
        return Missing(f"its library does not load ({error}). To build it again, {_REINSTALL}")
    try:
        jax_compat.register_cpu_target(TARGET, handler)
    except (ImportError, AttributeError, TypeError) as error:
        return Missing(
            f"jaxlib {jax.lib.__version__} lacks the call that registers its library ({error}). "
            "Upgrade lrnjax, or install an older jax and jaxlib"
        )
    except RuntimeError as error:
        return Missing(
            f"jaxlib {jax.lib.__version__} refuses its library ({error}). XLA supports a kernel "
            "for twelve months: upgrade lrnjax, or install an older jax and jaxlib"
        )
    library.LrnjaxSupports.restype = ctypes.c_bool
    return library


def _why_absent(folders: list[Path]) -> str:
    source = next((f.parent for f in folders if (f / "CMakeLists.txt").exists()), None)
    for distribution in importlib.metadata.distributions(name="lrnjax"):
        installed = Path(str(distribution.locate_file("lrnjax")))
        if source and any((installed / "_cpu").glob(_FILE)):
            return (
                f"Python imported the source folder {source}, which has no compiled kernels, in "
                f"place of the installed copy {installed}. Start Python in another folder, or "
                "install with `pip install -e .`"
            )
    if source:
        return (
            f"the source folder {source} has no compiled kernels. Build them with `./run` or "
            "`pip install -v -e .`, which take a C++17 compiler"
        )
    return (
        "it was not built, which takes a C++17 compiler: the install found none, or the build "
        f"failed. With GCC or Clang present, {_REINSTALL}, which also shows the build"
    )
