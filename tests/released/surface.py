"""Describes the signatures and command lines of whichever lrnjax is imported."""

import argparse
import functools
import inspect
import json
import pathlib
import runpy
import sys
from unittest import mock

import lrnjax


def resolve(name):
    return functools.reduce(getattr, name.split(".")[1:], lrnjax)


def signature(name):
    """Each parameter's kind and default, by name."""
    target = resolve(name)
    if inspect.isclass(target) and not issubclass(target, tuple):
        parameters = list(inspect.signature(target.__init__).parameters.values())[1:]
    else:
        parameters = inspect.signature(target).parameters.values()
    return {p.name: [p.kind.name, _default(p.default)] for p in parameters}


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    plain = isinstance(value, int | float | str | tuple | type | None)
    return repr(value) if plain else "an object"


class _Parsed(Exception):
    pass


def parser(command, root):
    """The parser of a script or a `python -m` module, which is stopped before it does anything."""

    def stop(self, *args, **kwargs):
        raise _Parsed(self)

    folder = (root / command).parent if command.endswith(".py") else root
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.object(sys, "argv", [command]),
    ):
        try:
            if command.endswith(".py"):
                runpy.run_path(str(root / command), run_name="__main__")
            else:
                runpy.run_module(command, run_name="__main__")
        except _Parsed as parsed:
            return parsed.args[0]
    raise AssertionError(f"{command} parsed no arguments")


def released_command_lines(command):
    """The lines of every format."""
    paths = sorted(pathlib.Path(__file__).parent.glob("*/command_lines.json"))
    return [line for path in paths for line in json.loads(path.read_text())[command]]
