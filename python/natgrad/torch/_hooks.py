"""The base class of the hooks that the package attaches to a model."""

import contextlib
from typing import Any


class TransientHook:
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a hook that does nothing, and that can be unpickled without natgrad."""
        return getattr, (contextlib.nullcontext(), "__exit__")
