"""The inputs of one step, and the writing of its result to parameters of any precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from natgrad.torch._compat import foreach_add_, foreach_copy_, foreach_mul_
from natgrad.torch._precision import HALF_TYPES, add_rounding_noise
from natgrad.torch._random import create_generator


@dataclass(frozen=True)
class StepInputs:
    """The dictionaries have an entry for the index of each block with a gradient."""

    parameters: dict[int, Tensor]
    gradients: dict[int, Tensor]
    learning_rates: dict[int, float]
    decays: dict[int, float]
    """The fractions by which weight decay shrinks the parameters."""
    phase: tuple[bool, bool]
    """The fields of the core's `LearningRatePhase`."""
    seed: int
    """Seeds stochastic rounding. It is the same on every rank."""


def subtract_updates(
    parameters: Sequence[Tensor], updates: Tensor, decays: Sequence[float], is_enabled: Tensor | float, seed: int
) -> None:
    """Subtracts a stack of updates from parameters of one shape and type, and decays them if `is_enabled` is 1.

    It overwrites `updates`.
    """
    updates, dtype = updates.reshape(len(parameters), *parameters[0].shape), parameters[0].dtype
    parts = updates.unbind()
    for decay in set(decays) - {0.0}:
        offsets = [offset for offset, value in enumerate(decays) if value == decay]
        weights = torch.stack([parameters[offset] for offset in offsets]).to(updates.dtype).mul_(is_enabled)
        # As on the host, the decay follows the update.
        foreach_mul_(selected := [parts[offset] for offset in offsets], 1 - decay)
        foreach_add_(selected, weights.unbind(), decay)
    if dtype in HALF_TYPES:
        weights = torch.stack(list(parameters)).float().sub_(updates)
        rounded = add_rounding_noise(weights.clone(), dtype, create_generator(weights.device, seed))
        # Noise could move a weight that is a power of 2, even without an update.
        foreach_copy_(parameters, rounded.where(updates != 0, weights).unbind())
    else:
        foreach_add_(parameters, parts, -1)
