"""Records the backward passes that produced the current gradients."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from natgrad.torch._compat import foreach_norm, get_version
from natgrad.torch._distributed import ProcessGroup
from natgrad.torch._losses.families import SquaredError, Term
from natgrad.torch._losses.matching import find_terms
from natgrad.torch._precision import upcast_to_float32
from natgrad.torch._settings import DEFAULTS
from natgrad.torch._tracing.replay import Replay
from natgrad.torch._tracing.trace import Trace

# Bounds the memory of a loop that never steps. The latest passes then represent all of them.
_MAX_TRACE_COUNT: int = DEFAULTS["max_micro_batch_count"]


class LossStatistics(NamedTuple):
    """Sums over a step's losses as they were passed to `backward`, averaged over the ranks."""

    loss: float
    # These two are summed over the ranks.
    variable_count: float
    row_count: float
    # The total weight of the squared errors, and that of all other terms.
    squared_error_weight: float
    other_weight: float
    # The weighted sum of the squared errors.
    squared_error: float
    # The factor applied to all gradients after `backward`, as by GradScaler or clipping. NaN if one is not finite.
    gradient_factor: float
    # The fraction of the backward passes whose traces are retained.
    retained_fraction: float

    @property
    def total_weight(self) -> float:
        return self.other_weight + self.squared_error_weight


class BackwardPassRecorder:
    def __init__(self, get_parameters: Callable[[], Sequence[Tensor]], allow_unknown_terms: bool) -> None:
        self._get_parameters, self.allow_unknown_terms = get_parameters, allow_unknown_terms
        self._shares_parameters_cache: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._has_ever_recorded = False
        self.clear()

    def clear(self) -> None:
        # Each trace with its loss sums. They are None if the original graph could not be read, as when it is compiled.
        self._passes: deque[tuple[Trace, Tensor | None]] = deque(maxlen=_MAX_TRACE_COUNT)
        self._pass_count = 0
        self._had_unrecorded_gradients = False
        # These two describe the gradients after the latest recorded pass.
        self._gradient_norms: dict[int, Tensor] = {}
        self._gradient_versions: list[tuple[int, int]] = []

    @property
    def traces(self) -> list[Trace]:
        return [trace for trace, _ in self._passes]

    def _get_gradients(self) -> dict[int, Tensor]:
        gradients = enumerate(parameter.grad for parameter in self._get_parameters())
        return {index: gradient for index, gradient in gradients if gradient is not None and gradient.numel()}

    def get_dense_gradients(self) -> dict[int, Tensor]:
        return {index: gradient.to_dense() for index, gradient in self._get_gradients().items()}

    def _get_gradient_values(self) -> dict[int, Tensor]:
        """Returns the stored elements of each gradient, which for a sparse one omit the zeros."""
        return {
            index: gradient.coalesce().values() if gradient.is_sparse else gradient
            for index, gradient in self._get_gradients().items()
        }

    def _compute_gradient_norms(self) -> dict[int, Tensor]:
        values = self._get_gradient_values()
        return dict(zip(values, foreach_norm(list(map(upcast_to_float32, values.values()))), strict=True))

    def _get_gradient_versions(self) -> list[tuple[int, int]]:
        return [(id(gradient), get_version(gradient)) for gradient in self._get_gradients().values()]

    def _shares_parameters(self, module: nn.Module) -> bool:
        if module not in self._shares_parameters_cache:
            parameter_ids = set(map(id, self._get_parameters()))
            self._shares_parameters_cache[module] = not parameter_ids.isdisjoint(map(id, module.parameters()))
        return self._shares_parameters_cache[module]

    @contextlib.contextmanager
    def record_backward(self, trace: Trace, loss: Tensor) -> Iterator[None]:
        if not any(self._shares_parameters(call.function) for call in trace.calls):
            yield
            return
        # Reading the gradients synchronizes with the device, so the first pass of each later step skips it.
        is_checked = self._passes or not self._has_ever_recorded
        if is_checked and self._get_gradient_versions() != self._gradient_versions:
            if any(values.any() for values in self._get_gradient_values().values()):
                self._had_unrecorded_gradients = True
            else:
                # `model.zero_grad()` does not notify the optimizer.
                self.clear()
        sums, trace.allow_unknown_terms = None, self.allow_unknown_terms
        # A failure must not interrupt the user's backward pass. The replay in `compute_statistics` raises it again.
        with contextlib.suppress(Exception):
            sums = _compute_loss_sums(trace, loss, find_terms(loss, trace))
        yield
        self._passes.append((trace, sums))
        self._pass_count += 1
        self._has_ever_recorded = True
        self._gradient_norms, self._gradient_versions = self._compute_gradient_norms(), self._get_gradient_versions()

    def compute_statistics(self, process_group: ProcessGroup) -> LossStatistics:
        """Synchronizes with the device once."""
        pass_sums = []
        for trace, sums in self._passes:
            trace.check_shapes()
            if sums is None:
                replay = Replay(trace, self._get_parameters(), {})
                sums = _compute_loss_sums(trace, replay.loss, replay.terms)
            pass_sums.append(sums)
        retained_fraction = len(pass_sums) / self._pass_count
        total = pass_sums[0] if len(pass_sums) == 1 else torch.stack(pass_sums).sum(0) / retained_fraction
        means = process_group.all_reduce_mean(torch.cat([total, self._compute_gradient_factor()]))
        statistics = LossStatistics._make([*means.tolist(), retained_fraction])
        return statistics._replace(
            variable_count=statistics.variable_count * process_group.size,
            row_count=statistics.row_count * process_group.size,
        )

    def _compute_gradient_factor(self) -> Tensor:
        """Returns the factor common to all gradients. A mask or clamp leaves some unchanged, and so gives 1."""
        norms = self._compute_gradient_norms()
        after = torch.stack(list(norms.values())).double()
        before = torch.stack([self._gradient_norms.get(index, norm) for index, norm in norms.items()]).double()
        ratios, is_defined = after / before, (after > 0) & (before > 0)
        min_ratio, max_ratio = ratios.where(is_defined, torch.inf).amin(), ratios.where(is_defined, 0).amax()
        ratio = min_ratio.where(min_ratio > 1, max_ratio.clamp_max(1)).where(is_defined.any(), 1)
        return ratio.where((after + before).sum().isfinite(), torch.nan)[None]

    def remove_clipping(self, gradient_factor: float) -> float:
        """Returns the part of `gradient_factor` that undoes a loss scale or averages the passes."""
        factors = self.traces[-1].list_scalar_factors()
        for loss_scale in (1.0, *map(float, factors)):
            for divisor in (loss_scale, loss_scale * self._pass_count):
                if math.isclose(gradient_factor * divisor, 1, rel_tol=1e-5):
                    return gradient_factor
        # GradScaler multiplies the loss by a tensor, and clipping may follow its `unscale_`.
        loss_scale = next((float(factor) for factor in factors if isinstance(factor, Tensor)), 1.0)
        is_unscaled = 0 < gradient_factor * loss_scale < 1 and (loss_scale > 1 or gradient_factor > 1)
        return 1 / loss_scale if is_unscaled else 1.0

    def has_unrecorded_gradients(self) -> bool:
        """Whether a backward pass that was not recorded seems to have added to the first step's gradients.

        Clipping, masking and unscaling either multiply all gradients by one factor, or increase no norm.
        """
        norms = self._compute_gradient_norms()
        if self._had_unrecorded_gradients or norms.keys() - self._gradient_norms.keys():
            return True
        ratios = torch.stack([norm / self._gradient_norms[index] for index, norm in norms.items()])
        ratios = ratios[~ratios.isnan()]
        return bool(len(ratios) and ratios.max() > 1.01 * ratios.min() and ratios.max() > 1.01)


@torch.no_grad()
def _compute_loss_sums(trace: Trace, loss: Tensor, terms: Sequence[Term]) -> Tensor:
    """Returns the first six fields of `LossStatistics`."""
    sums = torch.zeros(6, dtype=torch.float64, device=loss.device)
    _, variable_count, row_count, squared_error_weight, other_weight, squared_error = sums
    variable_count.fill_(sum(term.weights.numel() for term in terms))
    row_count.fill_(max(call.row_count for call in trace.calls))
    for term in terms:
        if isinstance(term, SquaredError):
            squared_error_weight += term.weights.sum()
            squared_error += (term.weights * term.detached_values.square()).where(term.weights > 0, 0).sum()
        else:
            other_weight += term.weights.sum()
    # A mean over no targets is NaN, and its gradient is 0.
    sums[0] = loss.reshape(()).where(squared_error_weight + other_weight != 0, 0)
    return sums
