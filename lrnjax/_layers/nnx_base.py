"""How the NNX layers hold their settings and variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from lrnjax._core import checks
from lrnjax._layers import stored
from lrnjax._layers.types import Initializer


class Layer(nnx.Module):
    """Compares by value. Each subclass is a dataclass, whose fields are its settings."""

    def _set(self, settings: dict[str, Any], differentiable: Collection[str] = ()) -> None:
        """Takes the checked settings, and makes a variable for each learnable one.

        A `differentiable` setting may be given as a variable.
        """
        learnable = settings.get("learnable", ())
        for name, value in settings.items():
            given = getattr(self, name)
            scalar_array = isinstance(given, jax.Array | np.ndarray) and given.ndim == 0
            if name in learnable and (checks.is_traced(value) or not scalar_array):
                # The variable replaces it. But Flax keeps a scalar array in the state, so
                # checkpoints hold that one, and it stays.
                delattr(self, name)
            elif isinstance(given, nnx.Variable) and name in differentiable:
                pass  # the caller's own variable stays shared
            elif checks.is_traced(value):  # as a static attribute it would leak
                setattr(self, name, nnx.data(nnx.Variable(value)))
            elif isinstance(value, tuple) or isinstance(given, nnx.Variable):
                setattr(self, name, nnx.static(value))
            else:
                setattr(self, name, value)
        for name in learnable:
            start = stored.logarithm(settings[name], settings["param_dtype"])
            setattr(self, f"log_{name}", nnx.Param(start))

    def _learns(self, name: str) -> bool:
        return name in stored.RANGES and f"log_{name}" in vars(self)

    if not TYPE_CHECKING:  # which would take these to mean that any attribute exists

        def __getattribute__(self, name: str) -> Any:
            if name in stored.RANGES and self._learns(name):
                return stored.from_logarithm(name, vars(self)[f"log_{name}"].get_value())
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            if self._learns(name):
                raise AttributeError(
                    f"{name} is learnable, so it is read from log_{name}. To change it, write "
                    f"layer.log_{name}[...] = jnp.log(value)"
                )
            if name == "learnable" and any(map(self._learns, stored.RANGES)):
                raise AttributeError("learnable decides a layer's variables, so it cannot change")
            super().__setattr__(name, value)

    def _graph_node_set_key(self, key: Any, value: Any) -> None:
        """How `nnx.update` assigns. A checkpoint may hold a starting value, which nothing reads."""
        if self._learns(key) and key in vars(self):
            vars(self)[key] = value
        else:
            super()._graph_node_set_key(key, value)

    def _initialize(
        self: Any,
        name: str,
        initializer: Initializer,
        shape: tuple[Any, ...],
        rngs: nnx.Rngs | None,
    ) -> nnx.Param[jax.Array]:
        """A new variable. The default initializers draw no key, so later layers keep theirs."""
        keyless = rngs is None or initializer in (nnx.initializers.zeros, nnx.initializers.ones)
        key = None if rngs is None or keyless else rngs.params()
        try:
            return nnx.Param(initializer(key, shape, self.param_dtype))
        except TypeError as error:
            if rngs is not None:
                raise
            raise TypeError(f"rngs must be given if {name} is random, got None") from error

    def _values(self) -> dict[str, jax.Array]:
        return {
            name: v.get_value() for name, v in vars(self).items() if isinstance(v, nnx.Variable)
        }

    def _static_settings(self: Any) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if not self._learns(field.name)]
        fields = {name: getattr(self, name) for name in names}
        return {name: v for name, v in fields.items() if not isinstance(v, nnx.Variable)}

    def __eq__(self, other: object) -> bool:
        """Layers are equal if their settings and their variables' values are."""
        if not isinstance(other, Layer) or type(other) is not type(self):
            return NotImplemented
        return self is other or (
            self._static_settings() == other._static_settings()
            and all(np.array_equal(v, other._values()[name]) for name, v in self._values().items())
        )

    def __hash__(self) -> int:
        return hash(tuple(self._static_settings().values()))


def check_num_features(value: Any, **needed_by: bool) -> int | None:
    """For a layer whose one variable is optional."""
    ((flag, needed),) = needed_by.items()
    if value is None and needed:
        raise TypeError(f"num_features must be the number of channels if {flag}=True, got None")
    return None if value is None else checks.integer("num_features", value, minimum=0)
