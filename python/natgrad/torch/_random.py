"""Seeded random numbers that do not use PyTorch's global generator."""

from collections.abc import Sequence

import torch
from torch import Tensor


def create_generator(device: torch.device | str, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed % 2**32)


def sample_signs(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Samples -1 and 1 with equal probability, with the dtype and device of `like`."""
    return like.new_empty(shape).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
