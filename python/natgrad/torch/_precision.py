"""Conversions to and from half precision. Curvature is always computed in at least float32."""

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)
_FLOAT32_EXPONENT_MASK = 0x7F800000


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Converts a half-precision tensor, and returns any other unchanged."""
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def add_rounding_noise(weights: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Adds noise to float32 `weights` in place, so that a cast to `dtype` rounds stochastically.

    Rounding to the nearest value would discard most small updates.
    """
    noise = torch.empty_like(weights).uniform_(-0.5, 0.5, generator=generator).mul_(torch.finfo(dtype).eps)
    # The exponent bits alone give the largest power of 2 that does not exceed the magnitude.
    return weights.addcmul_(noise, (weights.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32))
