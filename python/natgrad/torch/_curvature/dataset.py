"""Presents a model, its loss function and data as the batches from which the core accumulates a Fisher."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from natgrad.torch._curvature.batch import Batch, ReplayedLosses
from natgrad.torch._layers.layout import Layout, plan_blocks, sort_blocks
from natgrad.torch._losses.families import SquaredError
from natgrad.torch._random import create_generator
from natgrad.torch._tracing.pytree import map_tensors
from natgrad.torch._tracing.trace import ModuleCall, NodeOutput, Trace, find_shape_error


class _ModelWithLoss(nn.Module):
    """A model and its loss, as one function of a batch."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., Tensor] | None) -> None:
        super().__init__()
        self.model, self.loss_fn, self.training = model, loss_fn, model.training
        self.duplicates_rows = False

    def forward(self, batch: Any) -> Tensor:
        if self.loss_fn is None:
            outputs = self._call_model(batch)
            loss = getattr(outputs, "loss", outputs["loss"] if isinstance(outputs, Mapping) else outputs)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise ValueError(
                    "without a loss_fn, the model must return its loss: pass loss_fn, or add labels to the batch"
                )
            return loss
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(
                "with a loss_fn, each batch must be a pair (inputs, targets): for one batch, pass [(x, y)]"
            )
        outputs, targets = self._call_model(batch[0]), batch[1]
        if not isinstance(self.loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) and (
            message := find_shape_error(outputs, targets)
        ):
            raise ValueError(message)
        if self.duplicates_rows:
            outputs, targets = map_tensors(lambda tensor: torch.cat([tensor, tensor]), (outputs, targets))
        return self.loss_fn(outputs, targets).sum()

    def _call_model(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, tuple | list) else self.model(inputs)


class Dataset:
    """The iterable of batches. It counts the rows, and retains the data if it may be iterated more than once."""

    def __init__(self, model: nn.Module, loss_fn: Any, batches: Iterable[Any], structure: str, seed: int) -> None:
        self.module, self.structure, self._seed = _ModelWithLoss(model, loss_fn), structure, seed
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise ValueError("the model has no parameters that require a gradient")
        # Matrix-free products run the model later, when its parameters may have changed.
        self._is_matrix_free = structure == "matrix-free"
        self._values = {
            index: tensor.detach().clone() for index, tensor in enumerate(self.parameters) if self._is_matrix_free
        }
        self._modes = {module: module.training for module in model.modules()}
        self._graph_cache: dict[Any, Any] = {}
        traces: Iterator[Trace] = map(self._create_trace, batches, itertools.count())
        if not (first_traces := list(itertools.islice(traces, 2))):
            raise ValueError("there are no batches: batches must yield at least one")
        self._traces: Iterable[Trace] = itertools.chain(first_traces, traces)
        if structure in ("matrix-free", "ekfac", "sample-space"):
            self._traces = list(self._traces)
        self._first_losses: ReplayedLosses | None = self._create_losses(first_traces[0], 0)
        loss_groups = list(self._first_losses.iterate_groups())
        self.is_mean = len(first_traces) == 1 or self._detect_mean_reduction(self._first_losses)
        self.exact_pass_count = max(loss_group.count_exact_passes() for loss_group in loss_groups)
        indices = [index for index, parameter in enumerate(self.parameters) if parameter.numel()]
        blocks = sort_blocks(plan_blocks(loss_groups, self.parameters, indices, structure, is_exact=True))
        is_float64 = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        self.layout = Layout(self.parameters, blocks, torch.float64 if is_float64 else torch.float32)
        self.row_counts: dict[int, int] = {}
        self._totals: dict[int, tuple[float, float]] = {}
        self.is_squared_error = all(
            isinstance(term, SquaredError) for loss_group in loss_groups for term in loss_group.terms
        )

    @property
    def can_restart(self) -> bool:
        """Whether a new iteration would yield every batch."""
        return isinstance(self._traces, list) or not self.row_counts

    def set_dtype(self, dtype: torch.dtype) -> None:
        self.layout = Layout(self.parameters, self.layout.blocks, dtype)

    def _detect_mean_reduction(self, first_losses: ReplayedLosses) -> bool:
        """Distinguishes a mean from a sum, whose total weight doubles when the rows are duplicated."""
        if reduction := getattr(self.module.loss_fn, "reduction", "mean" if self.module.loss_fn is None else None):
            return reduction in ("mean", "batchmean")
        self.module.duplicates_rows = True
        weights = [_sum_weights(losses) for losses in (first_losses, self._create_losses(first_losses.traces[0], 0))]
        self.module.duplicates_rows = False
        return weights[1] < 1.5 * weights[0]

    def _create_trace(self, batch: Any, batch_index: int) -> Trace:
        device = self.parameters[0].device
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        call = ModuleCall(self.module, (map_tensors(lambda tensor: tensor.to(device), batch),), {})
        # Each batch gets different dropout masks, which are the same in every product.
        seed = hash((self._seed, batch_index))
        call.generator_states = {
            device: create_generator(device, seed).get_state() for device in call.generator_states or ()
        }
        return Trace(NodeOutput(call, 0))

    def _create_losses(self, trace: Trace, batch_index: int) -> ReplayedLosses:
        seed = hash((self._seed, batch_index))
        return ReplayedLosses(
            [trace], self.parameters, seed, self._graph_cache, self._is_matrix_free, self._values, retains_graphs=True
        )

    def __iter__(self) -> Iterator[Batch]:
        modes = {module: module.training for module in self._modes}
        try:
            _set_modes(self._modes)
            for batch_index, trace in enumerate(self._traces):
                losses, self._first_losses = self._first_losses or self._create_losses(trace, batch_index), None
                self.row_counts[batch_index] = trace.calls[0].row_count
                batch = Batch(losses, self.layout, self.structure, 1.0, is_exact=True)
                batch.weight = self._get_batch_weight(batch_index) / batch.rows
                yield batch
                if not self._is_matrix_free:
                    self._record_totals(batch_index, losses)
        finally:
            _set_modes(modes)

    def _get_batch_weight(self, batch_index: int) -> int:
        return self.row_counts[batch_index] if self.is_mean else 1

    def _record_totals(self, batch_index: int, losses: ReplayedLosses) -> None:
        variable_count = sum(float(term.weights.count_nonzero()) for replay, _ in losses for term in replay.terms)
        self._totals[batch_index] = variable_count, self._get_batch_weight(batch_index) * _sum_weights(losses)

    def compute_likelihood_scale(self) -> float:
        """Returns the factor that converts F to the Fisher of a sum over all predicted variables, each of weight 1."""
        if not self._totals:
            for batch_index, batch in enumerate(self):
                self._record_totals(batch_index, batch.losses)
        variable_count, weight = map(math.fsum, zip(*self._totals.values(), strict=True))
        return variable_count / weight * (sum(self.row_counts.values()) if self.is_mean else 1)


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, mode in modes.items():
        vars(module)["training"] = mode


def _sum_weights(losses: ReplayedLosses) -> float:
    return sum(float(term.weights.sum()) for replay, _ in losses for term in replay.terms)
