"""What an operator and a back end must provide, and what they are told about a call."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, runtime_checkable

import jax

Implementation: TypeAlias = Literal["native", "pallas", "xla", "conv", "plain"]

Constant: TypeAlias = float | jax.Array  # a float is static
Residuals: TypeAlias = tuple[jax.Array, ...]
Gradients: TypeAlias = dict[str, jax.Array]  # by the parameter's name
Tangents: TypeAlias = dict[str, jax.Array]  # of the arguments that vary, by name


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is being compiled for."""

    platform: str  # "cpu", "cuda", "rocm" or "tpu"; "any" for inlined code
    device_kind: str | None = None  # "NVIDIA H100 80GB HBM3"; None if there is no such device here
    devices: int = 1  # how many devices XLA will split the call among
    exporting: bool = False  # for jax.export
    compute_capability: tuple[int, int] | None = None  # of an NVIDIA GPU that is present

    @property
    def partitioned(self) -> bool:
        return self.devices > 1

    @property
    def inlined(self) -> bool:
        """Whether the code runs outside the primitive, so JAX may differentiate it."""
        return self.platform == "any"

    @property
    def branches_are_cheap(self) -> bool:
        """A branch stalls an accelerator, and several devices would have to agree on it."""
        return self.platform == "cpu" and not self.partitioned


class Pytree:
    """Makes a frozen dataclass a pytree. Python numbers, strings and tuples are static fields."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        fields = vars(self).items()
        static = {name: v for name, v in fields if isinstance(v, int | float | str | tuple)}
        children = [(jax.tree_util.GetAttrKey(name), v) for name, v in fields if name not in static]
        return children, (tuple(static.items()), tuple(key.name for key, _ in children))

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        static, names = structure
        return cls(**dict(static), **dict(zip(names, children, strict=True)))


class Op(Pytree, abc.ABC):
    """A frozen dataclass that describes one call, apart from its input `x`.

    Its arrays are the parameters. Axes are negative, so that `vmap` can add leading axes to `x`.
    """

    @property
    @abc.abstractmethod
    def axes(self) -> tuple[int, ...]:
        """The axes along which one element of `x` affects another's result."""

    @abc.abstractmethod
    def result_types(self, x: Any) -> Sequence[jax.ShapeDtypeStruct]:
        """The types of `y` and of each residual. All have the rank of `x`, in every back end."""

    @property
    def parameters(self) -> dict[str, jax.Array]:
        """The arrays by name, in pytree order. Those of a nested operator have dotted names."""
        leaves = jax.tree.leaves_with_path(self)
        return {jax.tree_util.keystr(path, simple=True, separator="."): v for path, v in leaves}


class Backend(Hashable, Protocol):
    """A module or object that computes one operator. Unless it is a `Kernel`, it is JAX code.

    Such code gets a 16-bit `x` and `g` as float32, and the core rounds `y` and `dx`.
    """

    def forward(
        self, op: Any, x: jax.Array, *, save: bool, target: Target
    ) -> tuple[jax.Array, Residuals]:
        """`y` and the residuals, which may be left out unless `save`."""

    def backward(
        self,
        op: Any,
        x: jax.Array,
        residuals: Residuals,
        g: jax.Array,
        *,
        wrt: frozenset[str],
        target: Target,
    ) -> tuple[Gradients, jax.Array]:
        """The gradients of the parameters in `wrt`, and of `x`. Linear in the cotangent `g`.

        `residuals` is empty if the operator's function asked for them to be recomputed.
        """


class RangeGuard(NamedTuple):
    """How one call of a `FastFormula` covers the whole range of its floats."""

    fallback: Backend  # a slower form, which is right for any input
    can_redo: bool  # it can afford the branch that redoes results with the fallback
    headroom: float  # cotangents and tangents are scaled up by this, or a term could underflow


@runtime_checkable
class FastFormula(Backend, Protocol):
    """JAX code that gives NaN wherever its numbers may have overflowed or underflowed."""

    def range_guard(self, op: Any, target: Target) -> RangeGuard: ...


@runtime_checkable
class Kernel(Backend, Protocol):
    """A back end that XLA cannot look into and JAX cannot differentiate."""

    def refusal(self, op: Any, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
        """Why it cannot run this call, or None if it can."""

    def drawback(self, op: Any, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
        """Why `implementation=None` should skip it for a call that it can run, or None."""


@runtime_checkable
class BatchKernel(Kernel, Protocol):
    """A kernel that XLA can split along the batch, so that it runs under an automatic mesh."""

    SPLITS_BATCH: Literal[True]


@runtime_checkable
class CheckedKernel(Kernel, Protocol):
    """A kernel that is compiled for one kind of GPU, and checked there before its first use."""

    def probe(self, op: Any, x: jax.ShapeDtypeStruct) -> tuple[Op, jax.ShapeDtypeStruct]:
        """A small test call with this one's dtype and layout, and with types for its parameters.

        Each distinct probe is checked once. Its constants must be large enough that a wrong window
        changes the result for inputs of about 1.
        """


@jax.tree_util.register_static
class Backends(Mapping[str, Backend]):
    """An operator's back ends by name, fastest first. It includes "xla"."""

    def __init__(self, **by_name: Backend) -> None:
        self._by_name = by_name

    def __getitem__(self, name: str) -> Backend:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __hash__(self) -> int:  # it is a static argument of `jit`
        return hash(tuple(self.items()))

    def __repr__(self) -> str:  # for a printed jaxpr
        return f"Backends({', '.join(self)})"


class Missing(str):
    """A reason that is a fault of the installation, so that falling back deserves a warning."""
