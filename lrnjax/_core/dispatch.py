"""Which back end runs a call."""

from __future__ import annotations

import functools
import logging
import os
import typing
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from lrnjax._core import checks, first_use
from lrnjax._core.op import (
    Backend,
    Backends,
    BatchKernel,
    CheckedKernel,
    Implementation,
    Kernel,
    Missing,
    Op,
    Target,
)

_NAMES = (None, *typing.get_args(Implementation))

# A user context is part of jit's cache key, so changing it traces the function again.
_preference = jax.make_user_context(os.environ.get("LRNJAX_IMPLEMENTATION", "").strip() or None)


class Choice(NamedTuple):
    """An implementation's name, and why it was picked."""

    name: str
    reason: str


class Request(NamedTuple):
    """An operator's back ends, and the one that a call names (`required`) or prefers, if any."""

    backends: Backends
    name: str | None
    required: bool


class LocalCall(NamedTuple):
    """A call as its back end would get it."""

    op: Op
    x: jax.ShapeDtypeStruct
    target: Target
    split_axes: bool = False  # the type of x says that a normalized axis is split among devices
    mapped: bool = False  # under `vmap`, and parameters or their gradients differ by example


def prefer_implementation(name: Implementation | None) -> AbstractContextManager[None]:
    """Makes `implementation=None` mean `name` wherever it can run, within a `with` block.

    Other calls make the usual choice, and a call's own `implementation` wins. `"pallas"` must
    still pass its check on the device. It applies to functions that are traced in the block, in
    this thread; `jit` traces again when it changes.
    The environment variable `LRNJAX_IMPLEMENTATION` sets it for a whole process.

    >>> import jax.numpy as jnp, lrnjax
    >>> with lrnjax.prefer_implementation("xla"):
    ...     lrnjax.choose_implementation(jnp.ones((8, 96))).name
    'xla'

    Args:
        name: An implementation, as in `local_response_norm`. None restores the usual choice.
    """
    return _preference(checks.one_of("name", name, _NAMES))


def preference() -> str | None:
    """What `prefer_implementation`, or else `LRNJAX_IMPLEMENTATION`, has set."""
    return checks.one_of("LRNJAX_IMPLEMENTATION", _preference.value, _NAMES)


def make_request(backends: Backends, implementation: object) -> Request:
    """Checks a function's `implementation` argument, and applies the current preference."""
    if checks.one_of("implementation", implementation, _NAMES) is not None:
        return Request(backends, str(implementation), required=True)
    return Request(backends, preference(), required=False)


def choose(call: LocalCall, request: Request, *, warn: bool = False) -> Choice:
    """The requested back end, or else the preferred one, or else the fastest that suits."""
    backends = request.backends
    if request.name == "plain":
        return Choice("plain", "it was asked for" if request.required else "it is preferred")
    if request.name is not None and request.required:
        if refusal := _refusal(backends, request.name, call):
            raise ValueError(
                f"implementation={request.name!r} cannot run this call: {refusal}. "
                "Pass implementation=None to take the fastest one that can."
            )
        return Choice(request.name, "it was asked for")

    skipped: list[str] = []
    for name in dict.fromkeys(filter(None, [request.name, *backends])):
        preferred = name == request.name
        reason = _refusal(backends, name, call) or _reason_to_skip(backends, name, call, preferred)
        if not reason and preferred:
            return Choice(name, "it is preferred")
        if not reason and isinstance(backends[name], Kernel):
            return Choice(name, f"it is the fused kernel for {call.target.platform}")
        if not reason:
            return Choice(name, "; ".join(skipped))
        if warn and isinstance(reason, Missing) and not (call.split_axes or call.target.exporting):
            _warn_once(name, reason)
        skipped.append(f"not {name}, as {reason}")
    raise ValueError(f"no implementation can run this call: {'; '.join(skipped)}")


def differentiable_backend(backends: Backends, name: str | None) -> Backend:
    """The back end for forward-mode and higher derivatives, which no kernel computes."""
    backend = backends.get(name or "xla")
    return backends["xla"] if backend is None or isinstance(backend, Kernel) else backend


def _refusal(backends: Backends, name: str, call: LocalCall) -> str | None:
    if (backend := backends.get(name)) is None:
        return f"this function has only {', '.join(backends)} and plain"
    if not isinstance(backend, Kernel):
        return None
    if refusal := backend.refusal(call.op, call.x, call.target):
        return refusal
    if isinstance(backend, CheckedKernel):
        if call.mapped:
            return "vmap over a parameter, or over its gradient, is not supported"
        if refusal := first_use.refusal(call.target):
            return refusal
    if not call.target.partitioned:
        return None
    if call.split_axes:
        return "a kernel needs the normalized axes whole, and one is split among devices"
    if not isinstance(backend, BatchKernel):
        return "XLA cannot split this kernel: it needs shard_map, pmap or an explicit mesh"
    if call.target.exporting:
        return "an exported kernel needs shard_map, pmap or an explicit mesh"
    return None


def _reason_to_skip(backends: Backends, name: str, call: LocalCall, preferred: bool) -> str | None:
    """A kernel's drawback, unless it is preferred, or else its failed check on the device."""
    backend = backends[name]
    if not isinstance(backend, Kernel):
        return None
    if not preferred and (drawback := _drawback(backend, call)):
        return drawback
    if isinstance(backend, CheckedKernel):  # last, since it takes seconds
        return first_use.failure(backend, backends["xla"], call.op, call.x, call.target)
    return None


def _drawback(backend: Kernel, call: LocalCall) -> str | None:
    if call.target.exporting:
        return "an exported program must load without lrnjax"
    if call.target.partitioned and -call.x.ndim in call.op.axes and not call.mapped:
        return "the first axis is normalized, so every device would run the whole call"
    return backend.drawback(call.op, call.x, call.target)


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    logging.getLogger("lrnjax").warning(
        "lrnjax runs xla in place of its %s kernel, as %s. "
        'To silence this, pass implementation="xla" or set LRNJAX_IMPLEMENTATION=xla.',
        name,
        reason,
    )
