"""The user's settings. The core derives the optimizer config from them, in `defaults/torch.rs`."""

from dataclasses import dataclass

from natgrad import _native

# The constants of `defaults/torch.rs`, where each is documented, by field name.
DEFAULTS = _native.TensorOptimizer.get_defaults()


@dataclass(frozen=True)
class Settings:
    """The arguments of `NaturalGradient` that all its groups share. Rust reads the fields by name."""

    structure: str
    kind: str
    rule: str
    damping: float | None
    kl_limit: float | None
    momentum: float | None
    refresh_every: int | None
    memory: float | None
    seed: int

    @property
    def is_automatic(self) -> bool:
        return self.rule == "auto"

    def list_fisher_arguments(self) -> list[str]:
        """Returns the names of the given arguments that only have a meaning for a Fisher."""
        defaults = {"kind": "auto", "rule": "auto", "damping": None, "kl_limit": None}
        return [name for name, default in defaults.items() if getattr(self, name) != default]

    @property
    def allows_whitening(self) -> bool:
        return self.structure in ("auto", "whitening") and not self.list_fisher_arguments()


def normalize_name(name: object) -> str:
    """The core's spelling of a structure, kind or rule."""
    return str(name).lower().replace("_", "-")
