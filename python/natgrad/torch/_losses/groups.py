"""Groups the terms of a loss by the batch rows that they belong to, and runs backward passes over each group."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from natgrad.torch._layers.usages import ALL_ITEMS, ParameterUsage, find_usages
from natgrad.torch._losses.families import Term
from natgrad.torch._random import create_generator, sample_signs
from natgrad.torch._tracing.graph import Node, compute_gradients
from natgrad.torch._tracing.replay import Replay


class RandomStream(IntEnum):
    """The purposes of a group's random numbers. Each has a separate seed."""

    SAMPLED_FISHER = 0
    ROW_SIGNS = 1
    NOISE = 2
    ROW_FACTORS = 3
    ITEM_INDICES = 4


def group_terms(replay: Replay, graph_cache: dict[Any, Any], seed: int) -> list["LossGroup"]:
    """A term has the rows of the largest recorded batch whose size divides the term's first dimension."""
    batch_sizes = sorted({call.row_count for call in replay.trace.calls if call.row_count}, reverse=True)
    terms_by_row_count: dict[int, list[Term]] = {}
    for term in replay.terms:
        if term.values.numel():
            length = len(term.weights) if term.weights.ndim else 1
            row_count = next((size for size in batch_sizes if length % size == 0), length)
            terms_by_row_count.setdefault(row_count, []).append(term)
    return [
        LossGroup(replay, terms, row_count, graph_cache, seed + index)
        for index, (row_count, terms) in enumerate(terms_by_row_count.items())
    ]


class LossGroup:
    """Terms with the same rows. A backward pass starts from `cotangents`: one tensor for each term's values."""

    def __init__(
        self, replay: Replay, terms: list[Term], row_count: int, graph_cache: dict[Any, Any], seed: int
    ) -> None:
        self.replay, self.terms, self.row_count = replay, terms, row_count
        self._graph_cache, self._seed = graph_cache, seed
        self._values = [term.values for term in terms]

    @cached_property
    def usages(self) -> dict[int, list[ParameterUsage]]:
        return find_usages([values.grad_fn for values in self._values], self.replay.indices_by_id, self._graph_cache)

    @cached_property
    def has_padding(self) -> bool:
        return not all(bool(term.weights.all()) for term in self.terms)

    def create_generator(self, stream: RandomStream) -> torch.Generator:
        """Every generator of one stream gives the same numbers."""
        return create_generator(self._values[0].device, hash((self._seed, stream.value)))

    def count_exact_passes(self) -> int:
        """Returns the number of backward passes for the exact Fisher, which is the number of outputs in a row."""
        return sum(values.numel() for values in self._values) // self.row_count

    def compute_cotangents(self, kind: str, pass_index: int = 0) -> list[Tensor]:
        """The outer products of a row's cotangents, summed over the passes, are H: the Fisher of its values."""
        if kind == "empirical":
            return [term.compute_score() for term in self.terms]
        if kind == "sampled":
            return self._sampled_cotangents
        cotangents, column = [], pass_index
        for root in self._information_roots:
            matrix = root.reshape(self.row_count, -1)
            cotangent = torch.zeros_like(matrix)
            if 0 <= column < matrix.shape[1]:
                cotangent[:, column] = matrix[:, column]
            cotangents.append(cotangent.view(root.shape))
            column -= matrix.shape[1]
        return cotangents

    @cached_property
    def _information_roots(self) -> list[Tensor]:
        return [term.information.sqrt() for term in self.terms]

    @cached_property
    def _sampled_cotangents(self) -> list[Tensor]:
        """Random signs have the same second moment as sampled targets, and a lower variance."""
        generator = self.create_generator(RandomStream.SAMPLED_FISHER)
        return [root * sample_signs(root.shape, root, generator) for root in self._information_roots]

    def sample_normal_cotangents(self) -> list[Tensor]:
        """Unlike random signs, these almost surely do not cancel."""
        generator = self.create_generator(RandomStream.NOISE)
        return [root.new_empty(root.shape).normal_(generator=generator) for root in self._information_roots]

    def _scale_rows(self, tensors: Iterable[Tensor], factors: Tensor) -> list[Tensor]:
        return [(x.reshape(self.row_count, -1) * factors[:, None]).view(x.shape).to(x.dtype) for x in tensors]

    def multiply_output_fisher(self, kind: str, tangents: Sequence[Tensor]) -> list[Tensor]:
        """Returns Ht for each term."""
        if kind == "exact":
            return [term.information * tangent for term, tangent in zip(self.terms, tangents, strict=True)]
        cotangents = self.compute_cotangents(kind)
        row_dots = [(u * t).reshape(self.row_count, -1).sum(1) for u, t in zip(cotangents, tangents, strict=True)]
        return self._scale_rows(cotangents, torch.stack(row_dots).sum(0))

    def backpropagate(self, cotangents: Sequence[Tensor], usages: Iterable[ParameterUsage]) -> dict[Node, Tensor]:
        """Returns the gradient of the output of each usage's node."""
        shapes = {usage.node: usage.output_shape for usage in usages}
        gradients = compute_gradients(self._values, cotangents, {node: GradientEdge(node, 0) for node in shapes})
        return {
            node: gradients[node] if node in gradients else cotangents[0].new_zeros(shapes[node]) for node in shapes
        }

    def compute_row_gradients(
        self, cotangents: Sequence[Tensor], indices: Iterable[int], subset_count: int
    ) -> list[dict[int, Tensor]]:
        """Splits the rows into `subset_count` subsets, and returns the parameter gradients of each."""
        leaves = {index: self.replay.leaves[index] for index in indices}
        if not leaves:
            return []
        like = cotangents[0]
        subset_indices = torch.arange(self.row_count, device=like.device) % subset_count
        # Within a subset, random signs cancel the products of different rows in expectation.
        generator = self.create_generator(RandomStream.ROW_SIGNS)
        signs = sample_signs((self.row_count,), like, generator) if subset_count < self.row_count else like.new_ones(())
        return [
            compute_gradients(self._values, self._scale_rows(cotangents, signs * (subset_indices == index)), leaves)
            for index in range(subset_count)
        ]

    def split_rows(self, matrix: Tensor, usage: ParameterUsage) -> Tensor:
        """Reshapes a usage's activations or output gradients to [rows, positions, features]."""
        if self.row_orders[usage] == "trailing":
            return torch.unflatten(matrix, 0, (-1, self.row_count)).transpose(0, 1)
        return torch.unflatten(matrix, 0, (self.row_count, -1))

    @cached_property
    def row_orders(self) -> Mapping[ParameterUsage, str | None]:
        """Whether the batch dimension is "leading" or "trailing" among each usage's positions, or None if rows mix.

        It is detected by scaling each row's cotangent by a different factor.
        """
        usages = [usage for usages in self.usages.values() for usage in usages if usage.form != "gradient"]
        key = (self.row_count, *((usage.form, usage.output_shape) for usage in usages))
        if key not in self._graph_cache:
            cotangents, generator = self.sample_normal_cotangents(), self.create_generator(RandomStream.ROW_FACTORS)
            factors = 1 + torch.rand(
                self.row_count, generator=generator, device=cotangents[0].device, dtype=cotangents[0].dtype
            )
            unscaled = self.backpropagate(cotangents, usages)
            scaled = self.backpropagate(self._scale_rows(cotangents, factors), usages)
            self._graph_cache[key] = [
                _detect_row_order(
                    usage.read_output_gradients(unscaled[usage.node], ALL_ITEMS),
                    usage.read_output_gradients(scaled[usage.node], ALL_ITEMS),
                    factors,
                )
                for usage in usages
            ]
        return dict(zip(usages, self._graph_cache[key], strict=True))


def _detect_row_order(unscaled: Tensor, scaled: Tensor, factors: Tensor) -> str | None:
    if len(unscaled) % len(factors) == 0:
        count = len(unscaled) // len(factors)
        for order, expected in [("leading", factors.repeat_interleave(count)), ("trailing", factors.repeat(count))]:
            if not (scaled - unscaled * expected[:, None]).norm() > 1e-3 * unscaled.norm():
                return order
    return None
