"""Splits K-FAC's factors into diagonal tiles that fit the memory limit, and selects the inverse update period."""

from collections.abc import Sequence
from typing import NamedTuple

from natgrad import _native
from natgrad.torch._layers.layout import Layout
from natgrad.torch._settings import DEFAULTS

# A larger tile costs more time per step than it saves in steps.
MAX_TILE_DIM: int = DEFAULTS["max_tile_dim"]
# The state of a large model takes at most this many times the memory of its parameters.
_MAX_MEMORY_RATIO: float = DEFAULTS["max_state_memory_ratio"]
_LARGE_MODEL_PARAMETER_COUNT: int = DEFAULTS["large_model_parameter_count"]
_SMALL_MODEL_MEGABYTES: float = DEFAULTS["small_model_megabytes"]
_MAX_INVERSE_UPDATE_PERIOD: int = DEFAULTS["max_inverse_update_period"]


class Tiling(NamedTuple):
    """The partition of one block's two factors."""

    # 0 denotes a diagonal factor.
    tile_counts: list[int]
    # The elements of both factors. The state holds as many again for the inverses.
    element_count: int


def fit_tiles(layout: Layout, megabytes: float | None) -> list[Tiling]:
    parameters = [layout.parameters[index] for index in layout.parameter_indices]
    parameter_count = sum(parameter.numel() for parameter in parameters)
    if megabytes is None and parameter_count > _LARGE_MODEL_PARAMETER_COUNT:
        max_bytes = _MAX_MEMORY_RATIO * sum(parameter.nbytes for parameter in parameters)
    else:
        max_bytes = 1e6 * (megabytes or _SMALL_MODEL_MEGABYTES)
    max_element_count = int(max_bytes / layout.dtype.itemsize - parameter_count) // 2
    requested = [block.tile_counts for block in layout.blocks]
    fitted = _native.TensorOptimizer.fit_tiles(layout.shapes, requested, MAX_TILE_DIM, max(max_element_count, 0))
    tilings = list(map(Tiling._make, fitted))
    if megabytes is not None and (element_count := sum(tiling.element_count for tiling in tilings)) > max_element_count:
        required = (parameter_count + 2 * element_count) * layout.dtype.itemsize / 1e6
        raise MemoryError(f"memory is {megabytes:g}, but the optimizer's state needs at least {required:.3g} MB")
    return tilings


def select_inverse_update_period(layout: Layout, tilings: Sequence[Tiling] | None, forward_flops: float) -> int:
    """Returns the shortest period at which inverting the factors is cheap relative to the forward passes."""
    if tilings is None:
        return _MAX_INVERSE_UPDATE_PERIOD
    cost = DEFAULTS["inversion_cost_factor"] * sum(
        size**3 / tile_count**2
        for shape, tiling in zip(layout.shapes, tilings, strict=True)
        for size, tile_count in zip(shape, tiling.tile_counts, strict=True)
        if tile_count
    )
    periods: list[int] = DEFAULTS["inverse_update_periods"]
    return next((period for period in periods if cost <= period * forward_flops), _MAX_INVERSE_UPDATE_PERIOD)
