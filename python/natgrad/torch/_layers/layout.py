"""Arranges parameters as the core's blocks: matrices with a row for each input and a column for each output."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natgrad.torch._layers.usages import ParameterUsage
from natgrad.torch._losses.groups import LossGroup
from natgrad.torch._settings import DEFAULTS

# In training, a convolution with more groups shares one factor among them, which avoids a call for each group.
_MAX_GROUP_COUNT: int = DEFAULTS["max_group_count"]
# These structures need the gradient of each row. The others need only sums over the rows.
PER_ROW_STRUCTURES = ("dense", "block", "sample-space", "diagonal", "ekfac")

UsagesByIndex = Mapping[int, list[ParameterUsage]]


@dataclass(frozen=True)
class ParameterBlock:
    """A parameter, or one group of its first dimension, with an optional bias as the last row."""

    # `weight` and `bias` are parameter indices, and `form` is that of `ParameterUsage`.
    weight: int
    form: str
    bias: int | None = None
    is_transposed: bool = False
    group: int = 0
    group_count: int = 1
    # Whether the core sees the block as one row, whose output gradients are each sample's whole gradient.
    is_flat: bool = False
    # The tile counts of the two Kronecker factors, where 0 denotes a diagonal.
    tile_counts: tuple[int, int] = (1, 1)

    @property
    def parameter_indices(self) -> tuple[int, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def find_layer_usages(self, usages: UsagesByIndex) -> list[ParameterUsage] | None:
        """Returns the weight's usages if their layer I/O determines the block's whole gradient, and otherwise None."""
        weight_usages, bias_usages = usages.get(self.weight, []), [] if self.bias is None else usages.get(self.bias, [])
        forms = ("vector",) if self.form == "vector" else ("linear", "convolution", "embedding")
        linear_nodes = {usage.node for usage in weight_usages if usage.is_transposed == self.is_transposed}
        is_complete = (
            self.form != "gradient"
            and all(
                usage.form in forms and usage.group_count == weight_usages[0].group_count for usage in weight_usages
            )
            and all(self.group_count in (1, usage.group_count) for usage in weight_usages)
            and all(usage.linear_node in linear_nodes for usage in bias_usages)
        )
        return weight_usages if is_complete else None


class Layout:
    """Converts between tensors of the parameters' shapes and the matrices of the blocks."""

    def __init__(self, parameters: Sequence[Tensor], blocks: Sequence[ParameterBlock], dtype: torch.dtype) -> None:
        self.parameters, self.blocks, self.dtype = parameters, blocks, dtype
        self.device = parameters[blocks[0].weight].device
        self.parameter_indices = {index for block in blocks for index in block.parameter_indices}
        self._unflattened_shapes = [self._compute_matrix_shape(block) for block in blocks]
        self.shapes = [
            (1, row_count * column_count) if block.is_flat else (row_count, column_count)
            for block, (row_count, column_count) in zip(blocks, self._unflattened_shapes, strict=True)
        ]

    def _compute_matrix_shape(self, block: ParameterBlock) -> tuple[int, int]:
        weight = self.parameters[block.weight]
        if block.form == "vector":
            return 1, weight.numel()
        leading, trailing = len(weight) // block.group_count, weight.numel() // len(weight)
        row_count, column_count = (trailing, leading) if block.is_transposed else (leading, trailing)
        return row_count + (block.bias is not None), column_count

    def build_matrix(self, block: ParameterBlock, tensors: Mapping[int, Tensor]) -> Tensor:
        """Returns a block's unflattened matrix. A parameter that is missing from `tensors` contributes zeros."""
        weight, *bias = (
            tensors[index] if index in tensors else torch.zeros_like(self.parameters[index])
            for index in block.parameter_indices
        )
        if block.form == "vector":
            return weight.reshape(1, -1)
        weight = weight if weight.ndim == 2 else weight.reshape(len(weight), -1)
        if block.group_count > 1:
            weight, *bias = (tensor.chunk(block.group_count)[block.group] for tensor in (weight, *bias))
        if bias:
            bias_shape = (-1, 1) if block.is_transposed else (1, -1)
            weight = torch.cat([weight, bias[0].reshape(bias_shape)], int(block.is_transposed))
        return weight.T if block.is_transposed else weight

    def gather(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        matrices = []
        for block in self.blocks:
            matrix = self.build_matrix(block, tensors)
            matrix = matrix.reshape(1, -1) if block.is_flat else matrix
            matrices.append(matrix if matrix.dtype == self.dtype else matrix.to(self.dtype))
        return matrices

    def scatter(self, matrices: Iterable[Tensor]) -> dict[int, Tensor]:
        """Inverts `gather`, and returns views where possible."""
        chunks_by_index = defaultdict(list)
        for block, shape, matrix in zip(self.blocks, self._unflattened_shapes, matrices, strict=True):
            matrix = matrix.reshape(shape) if block.is_flat else matrix
            if block.bias is not None:
                chunks_by_index[block.bias].append(matrix[-1])
                matrix = matrix[:-1]
            chunks_by_index[block.weight].append(matrix.T if block.is_transposed else matrix)
        return {
            index: concatenate(chunks).reshape(self.parameters[index].shape)
            for index, chunks in chunks_by_index.items()
        }


def concatenate(tensors: Sequence[Tensor], dimension: int = 0) -> Tensor:
    """Like `torch.cat`, but does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dimension)


def sort_blocks(blocks: Iterable[ParameterBlock]) -> tuple[ParameterBlock, ...]:
    return tuple(sorted(blocks, key=lambda block: (block.weight, block.group)))


def plan_blocks(
    loss_groups: Sequence[LossGroup],
    parameters: Sequence[Tensor],
    indices: Iterable[int],
    structure: str,
    is_exact: bool,
) -> list[ParameterBlock]:
    """Returns blocks for the parameters at `indices`. Unless `is_exact`, they may use approximations for training."""
    usages: dict[int, list[ParameterUsage]] = {index: [] for index in indices}
    for loss_group in loss_groups:
        for index in usages.keys() & loss_group.usages.keys():
            usages[index] += loss_group.usages[index]
    used_indices = [index for index in usages if usages[index]]
    bias_indices = {node: index for index in used_indices if (node := usages[index][0].linear_node) is not None}
    may_share_factors = structure == "kfac" and not is_exact
    blocks = [
        block
        for index in used_indices
        for block in _plan_layer_blocks(index, parameters, usages, bias_indices, may_share_factors)
    ]
    for index in usages.keys() - {index for block in blocks for index in block.parameter_indices}:
        is_broadcast = all(usage.form == "vector" and usage.position_count > 1 for usage in usages[index])
        is_matrix = sum(size > 1 for size in parameters[index].shape) > 1 and len(parameters[index]) > 1
        if is_matrix and not is_broadcast:
            blocks.append(ParameterBlock(index, "gradient", is_transposed=True))
        else:
            blocks.append(ParameterBlock(index, "vector"))
    if structure in PER_ROW_STRUCTURES:
        blocks = [replace(block, is_flat=_must_flatten(block, loss_groups, structure, is_exact)) for block in blocks]
    return blocks


def _plan_layer_blocks(
    index: int,
    parameters: Sequence[Tensor],
    usages: UsagesByIndex,
    bias_indices: Mapping[object, int],
    may_share_factors: bool,
) -> list[ParameterBlock]:
    """Returns no blocks unless the parameter is the weight of a linear, convolution or embedding layer."""
    usage = next((usage for usage in usages[index] if usage.form != "embedding"), usages[index][0])
    group_count = 1 if may_share_factors and usage.group_count > _MAX_GROUP_COUNT else usage.group_count
    block = ParameterBlock(index, usage.form, is_transposed=usage.is_transposed, group_count=group_count)
    if usage.form in ("vector", "gradient") or block.find_layer_usages(usages) is None:
        return []
    bias_index, weight = bias_indices.get(usage.node), parameters[index]
    if bias_index is not None and (usage.is_transposed or usage.form == "linear") and group_count == usage.group_count:
        output_count = len(weight) if usage.is_transposed else weight.numel() // len(weight)
        with_bias = replace(block, bias=bias_index)
        if parameters[bias_index].shape == (output_count,) and with_bias.find_layer_usages(usages):
            block = with_bias
    return [replace(block, group=group) for group in range(group_count)]


def requires_independent_rows(structure: str, is_exact: bool) -> bool:
    """Approximate structures may treat a layer's rows as independent even if batch normalization mixes them."""
    return structure != "ekfac" and (structure != "diagonal" or is_exact)


def can_split_rows(loss_group: LossGroup, usages: Iterable[ParameterUsage], must_be_independent: bool) -> bool:
    return all(
        loss_group.row_orders[usage] or (not must_be_independent and usage.position_count % loss_group.row_count == 0)
        for usage in usages
    )


def _must_flatten(block: ParameterBlock, loss_groups: Iterable[LossGroup], structure: str, is_exact: bool) -> bool:
    for loss_group in loss_groups:
        usages = block.find_layer_usages(loss_group.usages)
        if usages is None or not can_split_rows(loss_group, usages, requires_independent_rows(structure, is_exact)):
            return True
        if structure == "sample-space" and sum(usage.position_count for usage in usages) > loss_group.row_count:
            return True
    return False
