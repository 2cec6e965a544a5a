"""The result of an optimizer step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """The result of one step."""

    outcome: str
    """"taken", or why the parameters are unchanged: "not-finite" (the batch), "singular" or "undone" (rejected)."""
    kl: float
    """The step's KL divergence. It is an estimate unless a trial evaluated the step."""
    trials: int
    """The number of step sizes that were evaluated."""
    damping: float
    """The value that was added to the Fisher's diagonal."""
