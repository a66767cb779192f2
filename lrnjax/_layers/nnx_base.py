"""How the NNX layers hold their settings and variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from flax import nnx

from lrnjax._core import checks
from lrnjax._layers import stored
from lrnjax._layers.settings import Settings
from lrnjax._layers.types import Initializer


class Layer(nnx.Module):
    """Compares by value. Each subclass is a dataclass, whose fields are its settings."""

    def _set(self, settings: Settings, differentiable: Collection[str] = ()) -> None:
        """Takes the checked settings, and makes a variable for each learnable one.

        A `differentiable` setting may be given as a variable.
        """
        for name, value in settings.items():
            learned = name in settings.get("learnable", ())
            if learned:
                start = stored.logarithm(value, settings["param_dtype"])
                setattr(self, f"log_{name}", nnx.Param(start))

            given = getattr(self, name)
            if isinstance(given, nnx.Variable) and name in differentiable and not learned:
                continue  # the caller's own variable stays shared
            if checks.is_traced(value):  # as a static attribute it would leak
                value = nnx.static(None) if learned else nnx.data(nnx.Variable(value))
            elif isinstance(value, tuple) or isinstance(given, nnx.Variable):
                value = nnx.static(value)
            # Otherwise Flax decides. It keeps a JAX scalar in the state, so checkpoints hold it.
            setattr(self, name, value)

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

    def _static_settings(self: Any) -> Settings:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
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
