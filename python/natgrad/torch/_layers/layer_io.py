"""Reads each block's layer I/O, which is its activations and output gradients, from a backward pass."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from natgrad.torch._layers.layout import Layout, ParameterBlock, can_split_rows, concatenate
from natgrad.torch._layers.usages import ALL_ITEMS, EmbeddingLookup, ItemIndices, ParameterUsage
from natgrad.torch._losses.groups import LossGroup, RandomStream
from natgrad.torch._settings import DEFAULTS
from natgrad.torch._tracing.graph import Node

# The core keeps only the diagonal of a larger factor, unless the factor is tiled.
_MAX_FACTOR_DIM: int = DEFAULTS["max_factor_dim"]
_MIN_ITEM_COUNT: int = DEFAULTS["min_item_count"]
# In training, the factors of a block without layer I/O are estimated from this many gradients.
_FALLBACK_GRADIENT_COUNT: int = DEFAULTS["fallback_gradient_count"]

# For each block, its usages, or None if it has no layer I/O.
_BlockUsages = Sequence[list[ParameterUsage] | None]


class FactorSummand(NamedTuple):
    """Adds the Gram matrix of `activations` to the sum in factor A, and that of `output_gradients` to factor G."""

    activations: Tensor
    output_gradients: Tensor
    position_count: Tensor | float
    # Whether the parameter was used as its transpose, so that the two matrices are exchanged.
    is_flipped: bool = False


class _Subsample(NamedTuple):
    """The items of a usage from which its factors are estimated."""

    item_indices: ItemIndices
    item_fraction: float
    # The positions of these items that affect the loss. None if all do.
    mask: Tensor | None


class LayerIoReader:
    """Reads the layer I/O of one loss group. It caches the activations, which are the same in every backward pass."""

    def __init__(self, loss_group: LossGroup, layout: Layout, max_position_count: int | None) -> None:
        self.loss_group, self._layout, self._max_position_count = loss_group, layout, max_position_count
        self._block_usages = [block.find_layer_usages(loss_group.usages) for block in layout.blocks]
        self._activations: dict[tuple[int, ParameterUsage], Tensor] = {}

    def _backpropagate(self, cotangents: Sequence[Tensor], block_usages: _BlockUsages) -> dict[Node, Tensor]:
        return self.loss_group.backpropagate(cotangents, (usage for usages in block_usages for usage in usages or ()))

    def _compute_fallback_gradients(
        self, cotangents: Sequence[Tensor], block_usages: _BlockUsages, subset_count: int
    ) -> dict[int, Tensor]:
        """Returns a [subset_count, rows, columns] tensor for each block that has no layer I/O."""
        layout = self._layout
        blocks = {index: block for index, block in enumerate(layout.blocks) if block_usages[index] is None}
        indices = {
            index for block in blocks.values() for index in block.parameter_indices if index in self.loss_group.usages
        }
        subsets = self.loss_group.compute_row_gradients(cotangents, indices, subset_count)
        return {
            block_index: torch.stack([layout.build_matrix(block, gradients).to(layout.dtype) for gradients in subsets])
            for block_index, block in blocks.items()
            if subsets
        }

    def _read_usage(
        self,
        block_index: int,
        usage: ParameterUsage,
        node_gradient: Tensor,
        item_indices: ItemIndices,
        activations: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the activations and output gradients in the block's orientation. The former may be given."""
        block = self._layout.blocks[block_index]
        group_usage = usage if block.group_count == 1 else usage.select_group(block.group)
        output_gradients = group_usage.read_output_gradients(node_gradient, item_indices)
        if usage.is_transposed != block.is_transposed:
            activations = group_usage.read_activations(item_indices) if activations is None else activations
            return self._append_bias_column(block, usage, output_gradients), activations
        if (block_index, usage) not in self._activations:
            activations = group_usage.read_activations(item_indices) if activations is None else activations
            self._activations[block_index, usage] = self._append_bias_column(block, usage, activations)
        return self._activations[block_index, usage], output_gradients

    def _append_bias_column(self, block: ParameterBlock, usage: ParameterUsage, activations: Tensor) -> Tensor:
        if block.bias is None:
            return activations
        adds_bias = any(bias.linear_node is usage.node for bias in self.loss_group.usages.get(block.bias, ()))
        return functional.pad(activations, (0, 1), value=float(adds_bias))

    def read_rows(
        self, cotangents: Sequence[Tensor], must_be_independent: bool
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields the index, activations and output gradients of each used block, as [rows, positions, features]."""
        loss_group, layout = self.loss_group, self._layout
        block_usages = [
            usages if usages is not None and can_split_rows(loss_group, usages, must_be_independent) else None
            for usages in self._block_usages
        ]
        node_gradients = self._backpropagate(cotangents, block_usages)
        row_gradients = self._compute_fallback_gradients(cotangents, block_usages, loss_group.row_count)
        for block_index, (block, usages) in enumerate(zip(layout.blocks, block_usages, strict=True)):
            if usages:
                pairs = [
                    [
                        loss_group.split_rows(matrix, usage)
                        for matrix in self._read_usage(block_index, usage, node_gradients[usage.node], ALL_ITEMS)
                    ]
                    for usage in usages
                ]
                activations, output_gradients = (
                    concatenate(tensors, 1).to(layout.dtype) for tensors in zip(*pairs, strict=True)
                )
                if not block.is_flat:
                    yield block_index, activations, output_gradients
                    continue
                row_gradients[block_index] = activations.mT.bmm(output_gradients)
            if block_index in row_gradients:
                gradients = row_gradients[block_index].reshape(loss_group.row_count, *layout.shapes[block_index])
                identity = torch.eye(gradients.shape[1], dtype=gradients.dtype, device=gradients.device)
                yield block_index, identity.expand(loss_group.row_count, -1, -1), gradients

    def read_summands(
        self, cotangents: Sequence[Tensor], covers_all_outputs: bool
    ) -> Iterator[tuple[int, FactorSummand]]:
        """Yields a block index and a summand for each usage.

        Args:
            covers_all_outputs: Whether `cotangents` are nonzero at every output that the loss does not ignore.
        """
        loss_group = self.loss_group
        node_gradients = mask_gradients = self._backpropagate(cotangents, self._block_usages)
        if loss_group.has_padding and not covers_all_outputs:
            pairs = zip(loss_group.sample_normal_cotangents(), loss_group.terms, strict=True)
            mask_gradients = self._backpropagate(
                [noise * (term.weights > 0) for noise, term in pairs], self._block_usages
            )
        # The groups of a convolution share one subsample.
        subsamples: dict[ParameterUsage, _Subsample] = {}
        for block_index, usages in enumerate(self._block_usages):
            for usage in usages or ():
                if usage not in subsamples:
                    subsamples[usage] = self._draw_subsample(usage, len(usages or ()), mask_gradients[usage.node])
                yield block_index, self._read_summand(block_index, usage, node_gradients[usage.node], subsamples[usage])
        subset_count = loss_group.row_count
        if self._max_position_count is not None:
            subset_count = min(subset_count, _FALLBACK_GRADIENT_COUNT)
        fallback_gradients = self._compute_fallback_gradients(cotangents, self._block_usages, subset_count)
        for block_index, gradients in fallback_gradients.items():
            # For a gradient g whose Fisher is A ⊗ G, the means of ggᵀ and of gᵀg are A and G times the other's trace.
            activations = gradients.mT.flatten(0, 1)
            yield block_index, FactorSummand(activations, gradients.flatten(0, 1), activations.square().sum())

    def _draw_subsample(self, usage: ParameterUsage, usage_count: int, mask_gradient: Tensor) -> _Subsample:
        item_indices: ItemIndices = ALL_ITEMS
        item_fraction, position_count = 1.0, usage.position_count * usage_count
        if self._max_position_count is not None and position_count > self._max_position_count:
            item_count = max(_MIN_ITEM_COUNT, math.ceil(usage.item_count * self._max_position_count / position_count))
            if item_count < usage.item_count:
                generator = self.loss_group.create_generator(RandomStream.ITEM_INDICES)
                item_indices = torch.randperm(usage.item_count, generator=generator, device=generator.device)[
                    :item_count
                ]
                item_fraction = item_count / usage.item_count
        # A position that the loss ignores is excluded from A.
        mask = usage.read_output_gradients(mask_gradient, item_indices).any(1) if self.loss_group.has_padding else None
        return _Subsample(item_indices, item_fraction, mask)

    def _read_summand(
        self, block_index: int, usage: ParameterUsage, node_gradient: Tensor, subsample: _Subsample
    ) -> FactorSummand:
        block, (item_indices, fraction, mask) = self._layout.blocks[block_index], subsample
        is_flipped, compact_activations = usage.is_transposed != block.is_transposed, None
        if isinstance(usage, EmbeddingLookup):
            # These rows have the same Gram matrix as the one-hot activations, which could be very large.
            roots = usage.count_lookups(item_indices, mask).sqrt()
            is_diagonal = len(roots) > _MAX_FACTOR_DIM or not block.tile_counts[is_flipped]
            compact_activations = roots[None] if is_diagonal else roots.diag()
        activations, gradients = self._read_usage(block_index, usage, node_gradient, item_indices, compact_activations)
        position_count = usage.position_count * fraction if mask is None else mask.sum()
        if mask is not None and compact_activations is None:
            activations = activations.where(mask[:, None], 0)
        if (shared_group_count := usage.group_count // block.group_count) > 1:
            row_count, column_count = self._layout.shapes[block_index]
            activations, gradients = activations.reshape(-1, row_count), gradients.reshape(-1, column_count)
            if usage.is_transposed:
                position_count = position_count * shared_group_count
            else:
                fraction *= shared_group_count
        gradients = gradients if fraction == 1 else gradients / math.sqrt(fraction)
        return FactorSummand(activations, gradients, position_count, is_flipped)


def merge_summands(summands: Sequence[FactorSummand], row_count: int) -> tuple[Tensor, Tensor]:
    """Returns all activations and output gradients, scaled so that the former's Gram matrix is `row_count` times A."""

    def compute_activation_rms(summand: FactorSummand) -> Tensor:
        return (summand.activations.square().sum() / summand.position_count).nan_to_num(0).sqrt()

    # A summand's Kronecker product is unchanged if a factor moves from one matrix to the other. That is used to give a
    # flipped summand the scale of the others, from which it would otherwise differ by orders of magnitude.
    reference = next((summand for summand in summands if not summand.is_flipped), None)
    all_activations, all_gradients = [], []
    for summand in summands:
        activations, gradients = summand.activations, summand.output_gradients
        if reference is not None and summand.is_flipped:
            rms, reference_rms = compute_activation_rms(summand), compute_activation_rms(reference)
            ratio = (reference_rms / rms).where(rms * reference_rms > 0, 1)
            activations, gradients = activations * ratio, gradients * (rms > 0) / ratio
        all_activations.append(activations)
        all_gradients.append(gradients)
    position_count, activations = sum(summand.position_count for summand in summands), concatenate(all_activations)
    if isinstance(position_count, Tensor):
        activations = activations * (row_count / position_count.clamp_min(1e-30)).sqrt()
    elif (scale := math.sqrt(row_count / max(position_count, 1))) != 1:
        activations = activations * scale
    return activations, concatenate(all_gradients)
