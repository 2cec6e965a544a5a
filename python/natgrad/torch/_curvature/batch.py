"""The core's `Batch`: provides the layer I/O and the Fisher-vector products of recorded losses."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from natgrad.torch._distributed import ProcessGroup
from natgrad.torch._layers.layer_io import LayerIoReader, merge_summands
from natgrad.torch._layers.layout import PER_ROW_STRUCTURES, Layout, concatenate, requires_independent_rows
from natgrad.torch._losses.groups import LossGroup, group_terms
from natgrad.torch._settings import DEFAULTS
from natgrad.torch._tracing.pytree import iterate_tensors
from natgrad.torch._tracing.replay import Replay
from natgrad.torch._tracing.trace import Trace

# In training, a layer's factors are estimated from at most this many positions.
_MAX_POSITION_COUNT: int = DEFAULTS["max_position_count"]


class LayerIo(NamedTuple):
    """Both matrices have `position_count` consecutive rows for each row of the batch."""

    activations: Tensor
    output_gradients: Tensor
    position_count: int


@dataclass
class ReplayedLosses:
    """Traces whose losses are summed. Iterating replays them on demand."""

    traces: Sequence[Trace]
    parameters: Sequence[Tensor]
    seed: int
    # The results of analyzing earlier graphs of the same model.
    graph_cache: dict[Any, Any]
    is_twice_differentiable: bool = False
    # Replacements for the values of some parameters, by index.
    values: Mapping[int, Tensor] = field(default_factory=dict)
    # If false, only one graph is in memory at a time.
    retains_graphs: bool = False
    _replays: dict[int, tuple[Replay, list[LossGroup]]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[tuple[Replay, list[LossGroup]]]:
        for index, trace in enumerate(self.traces):
            if index not in self._replays:
                if not self.retains_graphs:
                    self._replays.clear()
                replay = Replay(trace, self.parameters, self.values, self.is_twice_differentiable)
                self._replays[index] = replay, group_terms(replay, self.graph_cache, hash((self.seed, index)))
            yield self._replays[index]

    def get_first_groups(self) -> list[LossGroup]:
        """Returns the loss groups of the first trace."""
        return next(iter(self))[1]

    def iterate_groups(self) -> Iterator[LossGroup]:
        return (loss_group for _, loss_groups in self for loss_group in loss_groups)


class Batch:
    """Its Fisher is `weight` times that of `losses`.

    Rust uses `rows`, `finite`, `passes`, `average`, `multiply` and `propagate` by name.

    Args:
        is_exact: If false, factors are estimated from a subsample.
        inactive_blocks: If the losses do not use one of these blocks, it has no layer I/O. Other blocks get zeros.
    """

    def __init__(
        self,
        losses: ReplayedLosses,
        layout: Layout,
        structure: str,
        weight: float,
        *,
        is_exact: bool,
        process_group: ProcessGroup | None = None,
        inactive_blocks: Collection[int] = (),
    ) -> None:
        self.losses, self.layout, self.weight = losses, layout, weight
        self.process_group = process_group or ProcessGroup()
        self._structure, self._is_exact, self._inactive_blocks = structure, is_exact, inactive_blocks
        self._is_per_row = structure in PER_ROW_STRUCTURES
        losses.retains_graphs |= self._is_per_row or structure == "matrix-free"
        # Sample space holds the samples of all ranks, whereas the other structures hold means over the ranks.
        self._gathers_ranks = structure == "sample-space"
        self._readers: dict[LossGroup, LayerIoReader] = {}
        # For sample space, the layer I/O of each backward pass.
        self.samples: list[list[LayerIo | None]] = []
        self.has_updated_curvature = False

    @cached_property
    def _local_row_count(self) -> int:
        """All ranks use the same count, and pad their rows if necessary, so that they round identically."""
        if not self._is_per_row:
            return self.losses.traces[0].calls[0].row_count if self.process_group.size == 1 else 1
        row_count = sum(loss_group.row_count for loss_group in self.losses.iterate_groups())
        return int(max(self.process_group.all_gather_object(row_count)))

    @property
    def rows(self) -> int:
        return self._local_row_count * (self.process_group.size if self._gathers_ranks else 1)

    def check_finite(self) -> float:
        """Checks only the data, which avoids a forward pass. A product checks its own result."""
        trees = [arguments.tree for trace in self.losses.traces for arguments in trace.arguments.values() if arguments]
        return float(not any(tensor.sum().isnan() for tensor in iterate_tensors(trees)))

    def count_passes(self, kind: str) -> int:
        return self._exact_pass_count if kind == "exact" else 1

    @cached_property
    def _exact_pass_count(self) -> int:
        pass_count = max((loss_group.count_exact_passes() for loss_group in self.losses.iterate_groups()), default=1)
        self.losses.retains_graphs |= pass_count > 1
        return max(self.process_group.all_gather_object(pass_count)) if self._gathers_ranks else pass_count

    def average(self, statistic: Tensor) -> Tensor:
        return self.process_group.all_reduce_mean(statistic)

    def multiply(self, kind: str, matrices: Sequence[Tensor]) -> list[Tensor]:
        tangents, total = self.layout.scatter(matrices), dict[int, Tensor]()
        for replay, loss_groups in self.losses:
            vectors = dict(zip(replay.terms, replay.compute_jvp(tangents), strict=True))
            for loss_group in loss_groups:
                products = loss_group.multiply_output_fisher(kind, [vectors[term] for term in loss_group.terms])
                vectors.update(zip(loss_group.terms, products, strict=True))
            vjps = replay.compute_vjp([self.weight * vector for vector in vectors.values()], list(tangents))
            for index, vjp in vjps.items():
                total[index] = total[index] + vjp if index in total else vjp
        # The core modifies the results in place, and autograd may have returned one tensor twice.
        return [matrix.clone() for matrix in self.layout.gather(total)]

    def propagate(self, kind: str, pass_index: int) -> list[LayerIo | None]:
        self.has_updated_curvature = True
        used = self._read_rows(kind, pass_index) if self._is_per_row else self._read_factors(kind, pass_index)
        layer_io = [used.get(index) or self._create_unused_layer_io(index) for index in range(len(self.layout.blocks))]
        if self._gathers_ranks:
            gather = self.process_group.all_gather
            layer_io = [
                io and LayerIo(gather(io.activations), gather(io.output_gradients), io.position_count)
                for io in layer_io
            ]
            self.samples[pass_index:] = [layer_io]
        return layer_io

    def _create_unused_layer_io(self, block_index: int) -> LayerIo | None:
        if block_index in self._inactive_blocks:
            return None
        row_count, layout = self._local_row_count if self._is_per_row else 1, self.layout
        activations, output_gradients = (
            torch.zeros(row_count, size, dtype=layout.dtype, device=layout.device)
            for size in layout.shapes[block_index]
        )
        return LayerIo(activations, output_gradients, 1)

    def _iterate_readers(self, kind: str, pass_index: int) -> Iterator[tuple[LayerIoReader, list[Tensor]]]:
        """Yields each loss group's reader, and its cotangents for this backward pass."""
        max_position_count = None if self._is_exact else _MAX_POSITION_COUNT // len(self.losses.traces)
        scale = math.sqrt(self.weight * self._local_row_count)
        for loss_group in self.losses.iterate_groups():
            reader = self._readers.get(loss_group) or LayerIoReader(loss_group, self.layout, max_position_count)
            if self.losses.retains_graphs:
                self._readers[loss_group] = reader
            yield reader, [scale * cotangent for cotangent in loss_group.compute_cotangents(kind, pass_index)]

    def _read_factors(self, kind: str, pass_index: int) -> dict[int, LayerIo]:
        summands, layer_io, dtype = defaultdict(list), {}, self.layout.dtype
        for reader, cotangents in self._iterate_readers(kind, pass_index):
            for block_index, summand in reader.read_summands(cotangents, kind != "exact"):
                summands[block_index].append(summand)
        for block_index in list(summands):
            activations, output_gradients = merge_summands(summands.pop(block_index), self._local_row_count)
            layer_io[block_index] = LayerIo(activations.to(dtype), output_gradients.to(dtype), 1)
        return layer_io

    def _read_rows(self, kind: str, pass_index: int) -> dict[int, LayerIo]:
        chunks_by_block: dict[int, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)
        row_offset, must_be_independent = 0, requires_independent_rows(self._structure, self._is_exact)
        for reader, cotangents in self._iterate_readers(kind, pass_index):
            for block_index, activations, output_gradients in reader.read_rows(cotangents, must_be_independent):
                chunks_by_block[block_index].append((row_offset, activations, output_gradients))
            row_offset += reader.loss_group.row_count
        return {block_index: self._stack_rows(chunks) for block_index, chunks in chunks_by_block.items()}

    def _stack_rows(self, chunks: Sequence[tuple[int, Tensor, Tensor]]) -> LayerIo:
        """Concatenates chunks at their row offsets, with zeros for the missing rows and positions."""
        position_count = max(activations.shape[1] for _, activations, _ in chunks)
        ends = [offset for offset, _, _ in chunks[1:]] + [self._local_row_count]
        padded: tuple[list[Tensor], list[Tensor]] = [], []
        for index, ((offset, *pair), end) in enumerate(zip(chunks, ends, strict=True)):
            for tensors, x in zip(padded, pair, strict=True):
                padding = (0, 0, 0, position_count - x.shape[1], 0 if index else offset, end - offset - len(x))
                tensors.append(functional.pad(x, padding) if any(padding) else x)
        return LayerIo(concatenate(padded[0]).flatten(0, 1), concatenate(padded[1]).flatten(0, 1), position_count)
