"""Selects the Fisher's structure, type and blocks from the first losses."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natgrad.torch._curvature.batch import ReplayedLosses
from natgrad.torch._curvature.tiling import MAX_TILE_DIM
from natgrad.torch._distributed import ProcessGroup
from natgrad.torch._layers.layout import Layout, ParameterBlock, can_split_rows, plan_blocks, sort_blocks
from natgrad.torch._losses.families import SquaredError
from natgrad.torch._losses.groups import LossGroup
from natgrad.torch._settings import DEFAULTS, Settings

_MAX_SAMPLE_SPACE_PARAMETER_COUNT: int = DEFAULTS["max_sample_space_parameter_count"]
_MAX_SAMPLE_COUNT: int = DEFAULTS["max_sample_count"]
# `kind="auto"` is exact if that takes at most this many backward passes: by structure, and otherwise by rule.
_MAX_PASS_COUNTS = {"sample-space": DEFAULTS["max_sample_space_pass_count"], "matrix-free": float("inf")}
_MAX_AUTO_RULE_PASS_COUNT: int = DEFAULTS["max_auto_rule_pass_count"]
_MAX_OTHER_RULE_PASS_COUNT: int = DEFAULTS["max_other_rule_pass_count"]


@dataclass(frozen=True)
class Setup:
    structure: str
    kind: str
    blocks: tuple[ParameterBlock, ...]
    # The approximate number of multiply-adds in a step's forward passes.
    forward_flops: float

    def create_layout(self, parameters: Sequence[Tensor]) -> Layout:
        """The structures that factorize one large matrix need float64."""
        is_float64 = self.structure in ("dense", "block", "sample-space") or any(
            parameters[block.weight].dtype == torch.float64 for block in self.blocks
        )
        return Layout(parameters, self.blocks, torch.float64 if is_float64 else torch.float32)


def count_exact_passes(losses: ReplayedLosses) -> int:
    return max((loss_group.count_exact_passes() for loss_group in losses.get_first_groups()), default=1)


def is_small_model(parameters: Sequence[Tensor], indices: Collection[int]) -> bool:
    return sum(parameters[index].numel() for index in indices) <= _MAX_SAMPLE_SPACE_PARAMETER_COUNT


def fits_sample_space(losses: ReplayedLosses, pass_count: int, rank_count: int) -> bool:
    """Whether this rank's losses are least squares with few enough samples for sample space."""
    loss_groups = losses.get_first_groups()
    row_count = sum(loss_group.row_count for loss_group in loss_groups) * len(losses.traces) * rank_count
    is_small = pass_count * row_count <= _MAX_SAMPLE_COUNT and pass_count <= _MAX_PASS_COUNTS["sample-space"]
    return is_small and all(map(_is_least_squares, loss_groups))


def _is_least_squares(loss_group: LossGroup) -> bool:
    """The rows must also be independent, or each would need its own backward pass."""
    usages = [usage for usages in loss_group.usages.values() for usage in usages if usage.form != "gradient"]
    is_squared_error = all(isinstance(term, SquaredError) for term in loss_group.terms)
    return is_squared_error and can_split_rows(loss_group, usages, must_be_independent=True)


def create_setup(
    losses: ReplayedLosses, indices: Collection[int], settings: Settings, process_group: ProcessGroup
) -> Setup:
    """Resolves the settings that are "auto". The result has no blocks yet."""
    structure, kind, parameters = settings.structure, settings.kind, losses.parameters
    pass_count = max(process_group.all_gather_object(count_exact_passes(losses)))
    if structure == "auto":
        is_small = settings.is_automatic and is_small_model(parameters, indices)
        is_small = is_small and fits_sample_space(losses, pass_count, process_group.size)
        structure = "sample-space" if all(process_group.all_gather_object(is_small)) else "kfac"
    if kind == "auto":
        max_pass_count = _MAX_AUTO_RULE_PASS_COUNT if settings.is_automatic else _MAX_OTHER_RULE_PASS_COUNT
        kind = "exact" if pass_count <= _MAX_PASS_COUNTS.get(structure, max_pass_count) else "sampled"
    forward_flops = len(losses.traces) * sum(
        usage.position_count * parameters[index].numel()
        for loss_group in losses.get_first_groups()
        for index, usages in loss_group.usages.items()
        for usage in usages
        if usage.form != "embedding"
    )
    return Setup(structure, kind, (), max(process_group.all_gather_object(forward_flops)))


def extend_setup(
    setup: Setup, losses: ReplayedLosses, indices: Collection[int], is_automatic: bool, process_group: ProcessGroup
) -> Setup:
    """Adds blocks for the parameters at `indices`. All ranks get the same blocks, whichever parameters they used."""
    local_candidates: list[ParameterBlock] = []
    for _, loss_groups in losses:
        used_indices = [index for index in indices if any(index in loss_group.usages for loss_group in loss_groups)]
        planned = plan_blocks(loss_groups, losses.parameters, used_indices, setup.structure, is_exact=not is_automatic)
        if setup.structure == "kfac":
            planned = [_select_diagonal_factors(block, loss_groups, is_automatic) for block in planned]
        local_candidates += planned
    candidates = [block for blocks in process_group.all_gather_object(local_candidates) for block in blocks]
    candidates += [ParameterBlock(index, "vector", tile_counts=(1, 0)) for index in sorted(indices)]
    blocks = list(setup.blocks)
    covered_indices = {index for block in blocks for index in block.parameter_indices}
    for block in candidates:
        if block.group == 0 and covered_indices.isdisjoint(block.parameter_indices):
            blocks += [replace(block, group=group) for group in range(block.group_count)]
            covered_indices.update(block.parameter_indices)
    return replace(setup, blocks=sort_blocks(blocks))


def _select_diagonal_factors(
    block: ParameterBlock, loss_groups: Sequence[LossGroup], is_automatic: bool
) -> ParameterBlock:
    """Sets the tile count to 0 for each factor that is diagonal, or is approximated by its diagonal."""
    usages = [usage for loss_group in loss_groups for usage in loss_group.usages.get(block.weight, ())]
    tile_counts = [1, int(block.form != "vector" or not is_automatic)]
    output_nodes = {term.source_node for group in loss_groups for term in group.terms if term.is_elementwise}
    for usage in usages:
        if usage.form == "embedding" and (
            len(usages) == 1 or len(loss_groups[0].replay.leaves[block.weight]) > MAX_TILE_DIM
        ):
            tile_counts[usage.is_transposed != block.is_transposed] = 0
        if usage.group_count > block.group_count:
            tile_counts[usage.is_transposed] = 0
        if len(usages) == 1 and usage.node in output_nodes and usage.form == "linear":
            tile_counts[1] = 0
    return replace(block, tile_counts=(tile_counts[0], tile_counts[1]))
